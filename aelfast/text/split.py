"""Which pairs are the same, and which are held out."""

import numpy as np

from aelfast.text.store import Store

HELD_OUT_SHARE = 0.05
HELD_OUT_MOST = 2_000


def pair_keys(store: Store, rows: np.ndarray, longest: int) -> np.ndarray:
    """A 64-bit hash of each pair, blind to case and spacing. No utterance has over `longest` words."""
    folded = store.words.folded
    random = np.random.default_rng(0)
    by_word = random.integers(2**64, size=len(folded.distinct), dtype=np.uint64)[folded.numbers]
    by_position = random.integers(2**64, size=(longest + 1), dtype=np.uint64) | np.uint64(1)
    keys = [np.empty(0, np.uint64)]
    for block in store.blocks(rows, 2):
        sums = np.add.reduceat(by_word[block.values] * by_position[block.columns()], block.offsets[:-1])
        keys.append(sums[0::2] * by_position[-1] + sums[1::2])
    return np.concatenate(keys)


def among(keys: np.ndarray, few: np.ndarray) -> np.ndarray:
    """Which `keys` are in `few`. `np.isin` would sort all of `keys`, in five times their memory."""
    if not len(few):
        return np.zeros(len(keys), bool)
    ordered = np.sort(few)
    return ordered.take(np.searchsorted(ordered, keys), mode="clip") == keys


def hold_out(keys: np.ndarray, seed: int) -> np.ndarray:
    """The positions of the pairs to validate on, in order; none if there are not two different pairs.

    Repeated pairs are spared if possible, since every copy of a held-out pair leaves the training data.
    """
    _, firsts, copies = np.unique(keys, return_index=True, return_counts=True)
    wanted = min(HELD_OUT_MOST, max(1, round(HELD_OUT_SHARE * len(firsts))), len(firsts) - 1)
    fewest = np.partition(copies, wanted - 1)[wanted - 1]
    pool = np.sort(firsts[copies <= fewest])
    return np.sort(np.random.default_rng(seed % 2**64).choice(pool, wanted, replace=False))
