"""Finds two faults of ptxas in Hopper's machine code (SASS). Both give wrong results and no message.

Release 12.8 can build the descriptor of a wgmma, the asynchronous matrix product, from uniform registers that
nothing has set. Releases before 13.3 can overwrite a wgmma's operand while the product is still reading it.
"""

import re
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import triton

_LINE = re.compile(r"^(\.L_\w+):|^\s+/\*[0-9a-f]+\*/\s+(?:@\S+\s+)?(\S+)\s*(.*?)\s*;", re.MULTILINE)
_READ_ONLY = ("ST", "LDGSTS", "R2UR", "BAR", "WARPSYNC")  # Their first operand is no destination.


class Instruction(NamedTuple):
    label: str  # A label is a line of its own, without an opcode.
    opcode: str
    operands: str

    def written(self, kind: str) -> set[int]:
        """The registers of `kind`, "R" or "UR", that it sets."""
        found = re.match(rf"(?:U?P\w+, )?{kind}(\d+)\b", self.operands)
        if not found or "SETP" in self.opcode or (kind == "R" and self.opcode.startswith(_READ_ONLY)):
            return set()
        four = re.search(r"\.128|^LDSM.*\.4$", self.opcode)
        two = re.search(r"\.64|WIDE|^CS2R$|^LDSM.*\.2$", self.opcode)
        return set(range(int(found[1]), int(found[1]) + (4 if four else 2 if two else 1)))


def parse(listing: str) -> list[Instruction]:
    return [Instruction(*fields) for fields in _LINE.findall(listing)]


def disassemble(cubin: bytes) -> list[Instruction]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.nvdisasm.path, "--print-code", "--no-dataflow", file.name]
        return parse(subprocess.run(command, capture_output=True, text=True, check=True).stdout)


def loops(code: Sequence[Instruction]) -> Iterator[Sequence[Instruction]]:
    labels = {}
    for index, (label, opcode, operands) in enumerate(code):
        labels[label] = index
        target = re.search(r"\.L_\w+", operands) if opcode.startswith("BRA") else None
        if target and target[0] in labels:
            yield code[labels[target[0]] : index + 1]


def faults(code: Sequence[Instruction]) -> list[str]:
    """The instructions that show either fault. A loop is read twice over, as one turn overlaps the next."""
    found = [*_unset_reads(code), *_early_writes(code)]
    found += [each for body in loops(code) for each in _early_writes([*body, *body])]
    return [f"{opcode} {operands}" for _, opcode, operands in dict.fromkeys(found)]


def _unset_reads(code: Sequence[Instruction]) -> Iterator[Instruction]:
    known: set[int] = set()
    for each in code:
        written, read = each.written("UR"), [int(n) for n in re.findall(r"\bUR(\d+)", each.operands)]
        if each.opcode.startswith("HGMMA"):
            # Two registers describe each operand, unless the first operand is itself in registers.
            read = list(range(read[0] + (2 if _register_operand(each) else 0), read[0] + 4))
        if not known.issuperset(read[bool(written) :]):
            yield each
        known |= written


def _early_writes(code: Sequence[Instruction]) -> Iterator[Instruction]:
    groups: list[set[int]] = [set()]  # The registers that each group of products reads. The last is open.
    for each in code:
        if each.opcode.startswith("HGMMA"):
            groups[-1] |= _register_operand(each)
            if "gsb0" in each.operands:
                groups.append(set())
        elif each.opcode.startswith("WARPGROUP.DEPBAR"):
            groups = groups[-1 - int(each.operands.split(",")[1], 16) :]
        elif any(groups) and each.written("R") & set().union(*groups):
            yield each


def _register_operand(product: Instruction) -> set[int]:
    found = re.match(r"R\d+, R(\d+),", product.operands)
    return set(range(int(found[1]), int(found[1]) + 4)) if found else set()
