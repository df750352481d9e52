"""Libraries that only some users need."""

from importlib import import_module
from types import ModuleType

from aelfast.errors import UserError


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import `module`, or say how to install it."""
    try:
        return import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise UserError(
            f'{purpose} needs {package}: run pip install ".[{extra}]" in aelfast\'s source folder, '
            f"or pip install {package}"
        ) from error
