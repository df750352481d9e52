"""Builds server.cpp around one instruction set's kernels, and sends the ops' kernel calls to it."""

import ctypes
import os
import re
import runpy
import struct
import subprocess
import tempfile
from pathlib import Path

from filelock import FileLock

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
SOURCES = ROOT / "csrc" / "cpu"
BUILD = runpy.run_path(str(SOURCES / "build.py"))
KERNELS = re.findall(r"\(\*(\w+)\)\(", (SOURCES / "api.h").read_text())

CROSS_COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64-static"
SANITISERS = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
# Scratch memory starts as NaNs.
ASAN_OPTIONS = f"malloc_fill_byte=255:max_malloc_fill_size={1 << 30}"
LEAF = struct.Struct("<d7q")


def build(variant):
    """The instruction set and the command of a server: "aarch64", or a set's name for a sanitised one."""
    if variant == "aarch64":
        name, runner, compiler, linking = "neon_dotprod", [EMULATOR], [CROSS_COMPILER, "-O3"], ["-static"]
    else:
        name, runner, linking = variant, [], []
        compiler = [*BUILD["default_compiler"](), "-Og", "-g1", *SANITISERS]
    source, flags = BUILD["kernel_unit"](name)
    flags += [f"-include{header}" for header in ("stdio.h", HERE / "masks.h")]
    flags += [f'-DAELFAST_TILE_INSTRUCTIONS="{HERE / "tiles.h"}"']
    members = " ".join(f"KERNEL({kernel})" for kernel in KERNELS)
    serving = ["-std=c++20", "-O0", "-fno-sanitize=all", f"-DAELFAST_SET={name}"]
    units = {
        "kernels": (source, flags),
        "thread_pool": (SOURCES / "runtime" / "thread_pool.cpp", []),
        "server": (HERE / "server.cpp", [*serving, f"-DAELFAST_KERNELS={members}"]),
    }
    # Kept between runs, and shared by pytest's workers.
    program = ROOT / "build" / "servers" / variant / "server"
    program.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(program.with_name("lock")):
        BUILD["make"]([*compiler, *BUILD["FLAGS"]], units, linking, program)
    return name, [*runner, program]


class Crash(Exception):
    """The server ended badly. The message is what it printed."""


class Server:
    """Starts on the first call, and again after a crash."""

    def __init__(self, command):
        self.command, self.process, self.calls = command, None, 0

    def call(self, kernel, bf16, *arguments):
        """Copy every tensor's storage there, run the kernel, and copy them all back."""
        if self.process is None:
            self.errors = tempfile.TemporaryFile("w+")  # noqa: SIM115
            self.process = subprocess.Popen(
                self.command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self.errors,
                env={**os.environ, "ASAN_OPTIONS": ASAN_OPTIONS},
            )  # fmt: skip
        blocks, requests, replies = {}, self.process.stdin, self.process.stdout
        leaves = b"".join(_leaf(argument, blocks) for argument in arguments)
        memories = [(ctypes.c_char * size).from_address(address) for address, size in blocks.items()]
        requests.write(struct.pack("<4q", KERNELS.index(kernel), bf16, len(blocks), len(arguments)))
        for memory in memories:
            requests.writelines([struct.pack("<q", len(memory)), memory])
        requests.write(leaves)
        requests.flush()
        if not (result := replies.read(16)):
            self.stop()
            raise Crash("the server ended without a reply")
        for memory in memories:
            replies.readinto(memory)
        self.calls += 1
        return struct.unpack("<2q", result)

    def stop(self):
        """Raises Crash if the server had a fault, a leak included."""
        process, self.process = self.process, None
        if process is None:
            return
        with self.errors:
            process.communicate()
            if process.returncode:
                self.errors.seek(0)
                raise Crash(f"exit status {process.returncode}\n{self.errors.read()}")


class Kernels:
    """Stands in for the class of that name in aelfast._cpu."""

    def __init__(self, server, bf16):
        self.server, self.bf16 = server, bf16

    def __getattr__(self, kernel):
        return lambda *arguments: self.server.call(kernel, self.bf16, *arguments)


def _leaf(argument, blocks):
    """A number, or a matrix of `binding`, whose storage joins `blocks` (address: size)."""
    if not isinstance(argument, tuple):
        number = argument or 0
        return LEAF.pack(number, number if isinstance(number, int) else 0, -1, 0, 0, 0, 0, 0)
    address, *layout, tensor = argument
    if not address:
        return LEAF.pack(0, 0, -1, 0, *layout)
    storage = tensor.untyped_storage()
    blocks[storage.data_ptr()] = storage.nbytes()
    return LEAF.pack(0, 0, list(blocks).index(storage.data_ptr()), address - storage.data_ptr(), *layout)
