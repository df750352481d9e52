"""Word vectors in the formats of word2vec (text or binary), fastText and GloVe."""

from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from unicodedata import normalize

import numpy as np

from aelfast.errors import UserError
from aelfast.text.readers.files import MAX_LINE, read_bytes, too_long
from aelfast.text.words import fold

Entries = Iterator[tuple[int, bytes, bytes]]  # an entry's number, its word and its unparsed vector


def _lines(path: Path, pieces: Iterable[bytes]) -> Iterator[bytes]:
    rest = b""
    for piece in pieces:
        *lines, rest = (rest + piece).split(b"\n")
        yield from lines
        if len(rest) > MAX_LINE:
            raise too_long(f"a line of {path}")
    yield rest


def _text_entries(path: Path, pieces: Iterable[bytes], first_line: int) -> Entries:
    for number, line in enumerate(_lines(path, pieces), first_line):
        if parts := line.split(None, 1):
            yield number, parts[0], parts[-1]


def _binary_entries(path: Path, pieces: Iterable[bytes], width: int) -> Entries:
    held, number = b"", 0
    for piece in pieces:
        held, start = held + piece, 0
        while 0 <= (space := held.find(b" ", start)) < len(held) - 4 * width:
            number += 1
            yield number, held[start:space].strip(), held[space + 1 : space + 1 + 4 * width]
            start = space + 1 + 4 * width
        held = held[start:]
        if len(held) > MAX_LINE:
            raise too_long(f"entry {number + 1} of {path}")


def _is_number(field: bytes) -> bool:
    try:
        float(field)
    except ValueError:
        return False
    return True


def read_vectors(path: Path | str, wanted: Iterable[str] | None = None) -> dict[str, np.ndarray]:
    """The float32 vectors of the `wanted` words, or of all words.

    A wanted word that the file has only with capitals, such as paris, takes its first such vector.
    """
    path, wanted = Path(path), None if wanted is None else set(wanted)
    pieces = read_bytes(path)
    head = next(pieces, b"").removeprefix(b"\xef\xbb\xbf")
    first, _, body = head.lstrip().partition(b"\n")
    fields = first.split()
    has_header = len(fields) == 2 and all(field.isdigit() and len(field) < 12 for field in fields)
    promised, width = map(int, fields) if has_header else (None, len(fields) - 1)
    sample = body.lstrip().partition(b"\n")[0].split() if has_header else fields
    binary = has_header and not (len(sample) > width and all(map(_is_number, sample[-width:])))
    if width < 1 or not (has_header or all(map(_is_number, fields[1:]))):
        raise UserError(
            f"{path} is not a word2vec or GloVe file: its first line is not a word and its numbers"
        )
    rest = chain([body if has_header else head], pieces)
    entries = _binary_entries(path, rest, width) if binary else _text_entries(path, rest, 1 + has_header)
    exact: dict[str, np.ndarray] = {}
    folded: dict[str, np.ndarray] = {}
    count = 0
    for number, raw, values in entries:
        count += 1
        word = normalize("NFC", raw.decode(errors="replace"))  # word2vec cuts long words inside a character
        table, key = (exact, word) if wanted is None or word in wanted else (folded, fold(word))
        if key in table or not (wanted is None or key in wanted):
            continue
        numbers = [] if binary else values.split()
        if len(numbers) > width and not all(map(_is_number, numbers[:-width])):
            continue  # a phrase such as ". . ." in GloVe, which is never one of our words
        try:
            table[key] = np.frombuffer(values, "<f4").copy() if binary else np.array(numbers, np.float32)
            if len(table[key]) != width or not np.isfinite(table[key]).all():
                raise ValueError
        except ValueError:
            place = "entry" if binary else "line"
            raise UserError(f"{path} {place} {number} is not a word and {width} finite numbers") from None
    if promised is not None and count < promised:
        raise UserError(f"{path} is cut short or damaged: it has {count:,} of its {promised:,} vectors")
    return folded | exact
