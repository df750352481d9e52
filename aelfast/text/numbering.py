"""Turning a stream of texts into word numbers, fast enough for millions of pairs."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import count, islice

import numpy as np

from aelfast.text.analysers import analyse, analyser, english
from aelfast.text.ragged import Ragged
from aelfast.text.words import Word

_REMEMBERED = 2_000_000  # distinct stretches whose analysis is kept at hand
_BORDER = b"\xff"  # ends a text, and is stretch 0; no UTF-8 holds this byte
_SLOT_BITS = 20
_SPACES = np.uint64(0x2020202020202020)
_MASKS = np.array([256**size - 1 for size in range(9)], np.uint64)
_MIX = np.uint64(0x9E3779B97F4A7C15)


class Numbering:
    """Analyses each distinct stretch of text once. `words` numbers the words found so far.

    A stretch runs from space to space. In Chinese and Korean context matters, so it is the whole text.
    """

    def __init__(self, language: str) -> None:
        self.language = language
        self.words: dict[Word, int] = defaultdict(count().__next__)
        self._forget()

    def _forget(self) -> None:
        self._stretches: dict[bytes, int] = defaultdict(count(1).__next__, {_BORDER: 0})
        self._values, self._offsets = array("i"), array("q", [0, 0])  # each stretch's words
        self._slots = np.zeros((1 << _SLOT_BITS, 3), np.uint64)

    def _look_up(self, stretches: Iterable[bytes]) -> np.ndarray:
        return np.fromiter(map(self._stretches.__getitem__, stretches), np.int64)

    def _look_up_spaced(self, data: bytes) -> np.ndarray:
        """As `_look_up` on the parts of `data` between spaces, but with no Python object for most of them.

        A part of under 16 bytes fits in two integers. They pick a slot, which holds the last part seen there
        and its number; only on a miss is the dictionary asked.
        """
        data += b" " * 16
        edges = np.flatnonzero(np.diff(np.frombuffer(data, np.uint8) != ord(" "), prepend=False))
        starts, sizes = edges[0::2], edges[1::2] - edges[0::2]
        eights = np.ndarray(len(data) - 7, "<u8", data, strides=(1,))
        # The XOR makes a zero byte mean a space, so that padding differs from any text.
        low = (eights[starts] ^ _SPACES) & _MASKS[sizes.clip(0, 8)]
        high = (eights[starts + 8] ^ _SPACES) & _MASKS[(sizes - 8).clip(0, 8)]
        slots = ((low + high * _MIX) * _MIX >> np.uint64(64 - _SLOT_BITS)).view(np.int64)
        held = self._slots.take(slots, axis=0)
        missed = np.flatnonzero((held[:, 0] != low) | (held[:, 1] != high) | (sizes >= 16))
        spans = zip(starts[missed].tolist(), sizes[missed].tolist(), strict=True)
        numbers = held[:, 2].astype(np.int64)
        numbers[missed] = self._look_up(data[start : start + size] for start, size in spans)
        fresh = missed[np.unique(slots[missed], return_index=True)[1]]
        self._slots[slots[fresh]] = np.stack(
            [low[fresh], high[fresh], numbers[fresh].view(np.uint64)], axis=1
        )
        return numbers

    def __call__(self, texts: Sequence[str]) -> Ragged:
        if len(self._stretches) > _REMEMBERED:
            self._forget()
        known = len(self._stretches)
        if analyser(self.language) is english:
            numbers = self._look_up_spaced((b" %b " % _BORDER).join([*map(str.encode, texts), b""]))
        else:
            numbers = self._look_up(stretch for text in texts for stretch in (text.encode(), _BORDER))
        new = list(islice(reversed(self._stretches), len(self._stretches) - known))
        for words in analyse(map(bytes.decode, reversed(new)), self.language):
            self._values.extend(map(self.words.__getitem__, words))
            self._offsets.append(len(self._values))
        table = Ragged(np.frombuffer(self._values, np.int32), np.frombuffer(self._offsets, np.int64))
        return Ragged(numbers, np.append(0, np.flatnonzero(numbers == 0))).expand(table)
