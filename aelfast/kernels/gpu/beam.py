# ruff: noqa: ANN001, ANN201 (Triton reads annotations as types of its own)
# mypy: allow-untyped-defs
"""One step of beam search's bookkeeping, with a block for each query."""

import triton
import triton.language as tl
from torch import Tensor

from aelfast.kernels.gpu.launch import dense, launch

LENGTHS = tl.constexpr(64)  # Read at a time.
NEVER = tl.constexpr(float("-inf"))


def extend(
    scores: Tensor,
    ids: Tensor,
    totals: Tensor,
    words: Tensor,
    parents: Tensor,
    alive: Tensor,
    lengths: Tensor,
    trellis: Tensor,
    final: Tensor,
    *,
    end: int,
    n_best: int,
    shortest: int,
    rising: int,
) -> None:
    """Replace each of B queries' W replies by the best of their extensions, `scores` and `ids` (B W, K).

    `totals` (B W,) are the replies' scores, -inf for none, `words` their last words, and `parents` the rows
    that they extend. `lengths` (B,) counts the steps. Ids under `end` are forbidden, and so is `end` before
    `shortest` units.

    `trellis` (T, 3, B W) gets, for this step and each row, its total if it finished with `end`, or else -inf;
    and the new `words` and `parents`. A finished reply of length t scores total * final[0, t] + final[1, t].
    No total can rise after `rising` units. From then on, a query that cannot better its `n_best` replies is
    left with none. All the rows of a query that has any are `alive`.
    """
    width, k = len(totals) // len(lengths), scores.shape[1]
    slots, options = (max(least, triton.next_power_of_2(size)) for least, size in ((8, width), (16, k)))
    launch(
        extend_beams, (len(lengths), 1),
        (dense(scores), dense(ids), totals, words, parents, alive, lengths, trellis, final),
        (width, k, len(trellis), end, n_best, shortest, rising), (slots, options), slots // 8,
    )  # fmt: skip


@triton.jit
def extend_beams(
    scores, ids, totals, words, parents, alive, lengths, trellis, final,
    width, k, steps, end, n_best, shortest, rising,
    SLOTS: tl.constexpr, OPTIONS: tl.constexpr,
):  # fmt: skip
    query, slots = tl.program_id(0), tl.arange(0, SLOTS)
    first, rows, length = query * width, tl.num_programs(0).to(tl.int64) * width, tl.load(lengths + query)
    places = tl.arange(0, SLOTS * OPTIONS)
    row, there = first + places // OPTIONS, (places // OPTIONS < width) & (places % OPTIONS < k)
    offered = tl.load(ids + row * k + places % OPTIONS, there, 0).to(tl.int32)
    sums = tl.load(totals + row, there, NEVER) + tl.load(scores + row * k + places % OPTIONS, there, 0.0)
    sums = tl.where((sums > NEVER) & (offered >= end + (length < shortest).to(tl.int32)), sums, NEVER)

    ended, kept = tl.full((SLOTS,), NEVER, tl.float64), tl.full((SLOTS,), NEVER, tl.float64)
    said, extended = tl.zeros((SLOTS,), tl.int32), tl.zeros((SLOTS,), tl.int32)
    going = tl.zeros((), tl.int32)
    # No more than `width` extensions are the end word.
    for rank in range(2 * width):
        best = tl.max(sums)
        place = tl.min(tl.where(sums == best, places, SLOTS * OPTIONS))
        word = tl.max(tl.where(places == place, offered, 0))
        sums = tl.where(places == place, NEVER, sums)
        ended = tl.where(
            (word == end) & (rank < width) & (best > NEVER) & (slots == place // OPTIONS), best, ended
        )
        here = (word != end) & (slots == going)
        kept, said = tl.where(here, best, kept), tl.where(here, word, said)
        extended = tl.where(here, place // OPTIONS, extended)
        going += (word != end).to(tl.int32)

    mine = slots < width
    # A beam of one is greedy: its first end word is final.
    bound = tl.where(length + 1 >= rising, best_case(tl.max(kept), final, length + 1, steps), float("inf"))
    bound = tl.where(width > 1, bound, NEVER)
    unbeaten = tl.sum(reaches(ended, final, length, steps, bound))
    for start in range(0, length, LENGTHS):
        earlier = start + tl.arange(0, LENGTHS)[:, None]
        past = tl.load(
            trellis + earlier * 3 * rows + first + slots[None, :], (earlier < length) & mine[None, :], NEVER
        )
        unbeaten += tl.sum(reaches(past, final, earlier, steps, bound))

    kept = tl.where(unbeaten < n_best, kept, NEVER)
    tl.debug_barrier()  # Every thread has read what is now replaced.
    record = trellis + length * 3 * rows + first + slots
    tl.store(record, ended, mine)
    tl.store(record + rows, said.to(tl.float64), mine)
    tl.store(record + 2 * rows, (first + extended).to(tl.float64), mine)
    tl.store(totals + first + slots, kept, mine)
    tl.store(alive + first + slots, tl.full((SLOTS,), 1, tl.int8) * (tl.max(kept) > NEVER).to(tl.int8), mine)
    tl.store(words + first + slots, said.to(tl.int64), mine)
    tl.store(parents + first + slots, (first + extended).to(tl.int64), mine)
    tl.store(lengths + query, length + 1)


@triton.jit
def final_score(total, final, length, steps):
    return total * tl.load(final + length, length < steps, 1.0) + tl.load(
        final + steps + length, length < steps, NEVER
    )


@triton.jit
def reaches(total, final, length, steps, bound):
    return ((total > NEVER) & (final_score(total, final, length, steps) >= bound)).to(tl.int32)


@triton.jit
def best_case(total, final, least, steps):
    best = tl.full((LENGTHS,), NEVER, tl.float64)
    for start in range(least, steps, LENGTHS):
        best = tl.maximum(best, final_score(total, final, start + tl.arange(0, LENGTHS), steps))
    return tl.max(best)
