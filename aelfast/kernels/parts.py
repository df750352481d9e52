"""Finds the optional parts of an install. The ops run without any of them."""

import os
import shutil
import sysconfig
import warnings
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

NOT_INSTALLED = "it is not installed"


def extension_fault(name: str) -> str | None:
    """Why a compiled module cannot be used, or None once it is loaded."""
    if find_spec(name) is None:
        return NOT_INSTALLED
    try:
        import_module(name)
    except ImportError as error:
        warnings.warn(f"{name} does not load, so aelfast will be slower: run `aelfast doctor`", stacklevel=2)
        return f"it does not load: {error}"
    return None


def triton_fault() -> str | None:
    """Why triton cannot be used, found without its slow import. It builds its launchers as it runs."""
    if find_spec("triton") is None:
        return NOT_INSTALLED
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "triton needs a C compiler at run time, and there is none"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "triton needs Python.h at run time, and there is none"
    return None
