"""What a back end provides. The ops check their arguments, so a back end does not.

Letters: N rows, V words, H hidden width, D embedding width, B sequences, T steps, S positions attended
to, A attention width.

The activations' dtype is the *compute* dtype. Under autocast a table (`weight`, `embedding`, `bias` of a
sweep) may be float32 while they are 16-bit: the back end rounds a matrix as it reads. *Wide* is float32, or
float64 when that is the compute dtype. Inputs have any strides and are never written. Outputs are new and
contiguous. There is at least one row and one word. A NaN stays in its row, and ids stay in range.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

Gradients = tuple[Tensor | None, ...]

FEW_ROWS = 64  # Up to this many rows, a sweep mostly waits on memory.


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def rounded(gradients: Gradients, inputs: Gradients) -> Gradients:
    """Each of the wide `gradients` in its input's dtype."""
    pairs = zip(gradients, inputs, strict=True)
    return tuple(None if total is None or like is None else total.to(like.dtype) for total, like in pairs)


class Options(NamedTuple):
    """What turns hidden @ weight.T + bias into the logits of a softmax: see `reference.transform`.

    Every sweep takes the first two. `soft_embed` and rollouts also take `seeds`; `topk`, `sample` and
    `cross_entropy` take `banned`; the last two take `top_p`.
    """

    scale: float = 1.0  # 1 / temperature
    softcap: float = 0.0  # 0 for none
    seeds: Tensor | None = None  # (N,) int64, or (T, B) in a rollout: of each row's Gumbel noise
    banned: Tensor | None = None  # (N, K) int64: each row's forbidden words, and -1 in a spare place
    top_p: float = 1.0

    @property
    def only_scales(self) -> bool:
        return not self.softcap and self.seeds is None and not self.restricts

    @property
    def restricts(self) -> bool:
        return self.banned is not None or self.top_p != 1

    def of_rows(self, rows: int | slice | Tensor) -> "Options":
        """For some of the rows, or for one step of a rollout."""
        seeds, banned = (None if each is None else each[rows] for each in (self.seeds, self.banned))
        return Options(self.scale, self.softcap, seeds, banned, self.top_p)


PLAIN = Options()


class Tables(NamedTuple):
    weight: Tensor  # (V, H)
    embedding: Tensor  # (V, D)
    bias: Tensor | None  # (V,)
    options: Options = PLAIN


class Soft(NamedTuple):
    """An expected embedding, and what its backward pass needs.

    A logit's gradient is p * (g·E[word] - g·expected). At the top word of a sharp softmax that difference
    cancels, so there it is taken as -p * g·offset.
    """

    expected: Tensor  # (N, D) wide
    offset: Tensor  # (N, D) wide: expected - E[top]
    top: Tensor  # (N,) int64: the likeliest word
    lse: Tensor  # (N,) wide: log-sum-exp of the logits


class LogProbs(NamedTuple):
    """Three results for each row, and what their backward pass needs. All are (N,), and wide but for `top`.

    At the top word of a sharp softmax, logit - lse has lost its digits, so `of_top` stands in for it.
    """

    of_target: Tensor  # log p[target]
    entropy: Tensor
    lse: Tensor
    top: Tensor  # int64: the likeliest word
    of_top: Tensor  # log p[top]

    @classmethod
    def empty(cls, hidden: Tensor) -> "LogProbs":
        floats = wide(hidden.dtype)
        dtypes = floats, floats, floats, torch.int64, floats
        return cls(*[hidden.new_empty(hidden.shape[0], dtype=dtype) for dtype in dtypes])


class Sweeps(Protocol):
    """Passes over the vocabulary, in memory that does not grow with N × V."""

    def soft_embed(self, hidden: Tensor, tables: Tables) -> Soft: ...

    def soft_embed_backward(
        self, hidden: Tensor, tables: Tables, soft: Soft, grad: Tensor, needs: Sequence[bool]
    ) -> Gradients:
        """Gradients of (hidden, weight, embedding, bias), each in its input's dtype, or None if not needed.

        `grad` is (N, D) in the compute dtype.
        """

    def cross_entropy(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        options: Options,
        target: Tensor,
        row_weight: Tensor,
        smoothing: float,
        needs: Sequence[bool],
        narrow: bool = False,
    ) -> tuple[Tensor, Tensor, Gradients]:
        """Each row's -log p[target] and log-sum-exp, and gradients of (hidden, weight, bias). All are wide.

        The logits' gradient is row_weight * (p - (1 - smoothing) * one_hot(target) - smoothing / V), with
        `row_weight` (N,) wide, of any magnitude. `target` is (N,) int64, and -1 in a row to ignore, which
        gives zeros throughout. Up to FEW_ROWS rows may ask for a `narrow` gradient, in the weight's dtype.
        There is no `smoothing` together with a softcap.
        """

    def log_probs(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        options: Options,
        target: Tensor,
        saved: Tensor | None = None,
    ) -> LogProbs:
        """`target` is (N,) int64, with a word in every row. A logit of -inf adds nothing to the entropy.

        `saved` (`kernels.saved_rows`, V) is new float32 memory, which is written. The backward pass may read
        those rows' logits from it.
        """

    def log_probs_backward(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        options: Options,
        target: Tensor,
        found: LogProbs,
        upstream: Sequence[Tensor],
        needs: Sequence[bool],
        saved: Tensor | None = None,
    ) -> Gradients:
        """Gradients of (hidden, weight, bias), each in its input's dtype, or None if not needed.

        `upstream` is a, b and c, each (N,) wide: the gradients of the first three fields of `found`. The
        logits' gradient is a * (one_hot(target) - p) - b * p * (log p + entropy) + c * p.
        """

    def topk(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, options: Options, k: int
    ) -> tuple[Tensor, Tensor]:
        """Log-probabilities (N, k) wide and distinct ids (N, k) int64, best first, for 1 <= k <= V."""

    def sample(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, options: Options, uniform: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The word at which each row's cumulative probability passes `uniform` (N,) float64.

        Returns log-probabilities (N,) wide and ids (N,) int64.
        """


COUNTED = "approximate_embedding", "topk", "sample", "cross_entropy"


class Pack(NamedTuple):
    """What lets sweeps do less work on frozen tables. A part that the method does not need is empty.

    Only the back end that made it can read it. The first eight have a row for each tile of words.
    """

    weight_centroids: Tensor
    weight_stats: Tensor
    weight_by_word: Tensor
    weight_by_column: Tensor
    embedding_centroids: Tensor
    embedding_stats: Tensor
    embedding_by_word: Tensor
    embedding_by_column: Tensor
    transposed: Tensor  # For importance sampling: the exact weight, a tile's column at a time,
    priorities: Tensor  # what decides whether a word is drawn,
    weight_mean: Tensor  # and the tables' mean rows.
    embedding_mean: Tensor
    tolerances: Tensor  # (3,): `rules.tolerances`
    counts: Tensor  # (4, 2) int64: for each of COUNTED, the rows that took 8 bits and that fell back


class PackedSweeps(Protocol):
    """`Sweeps` on tables in the compute dtype, within a pack's tolerances. Each adds to its `counts`.

    Of the `Options`, they take only the scale.
    """

    def pack(self, weight: Tensor, has_head: bool, tolerances: tuple[float, ...]) -> Pack:
        """For a `weight` that `rules.packs`. With `has_head`, its words are in `rules.word_order`."""

    def add_embedding(self, pack: Pack, embedding: Tensor, tied: bool) -> Pack:
        """A pack that shares the first one's parts, and also serves `soft_embed` and rollouts."""

    def record_size(self, pack: Pack, width: int) -> int:
        """The floats that a row with an embedding of `width` keeps for its backward pass."""

    def soft_embed(self, hidden: Tensor, tables: Tables, pack: Pack) -> tuple[Soft, Tensor]:
        """Also the record (N, `record_size`)."""

    def soft_embed_backward(
        self, hidden: Tensor, tables: Tables, pack: Pack, soft: Soft, record: Tensor, grad: Tensor
    ) -> Tensor:
        """The gradient of `hidden`."""

    def cross_entropy(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, pack: Pack
    ) -> tuple[Tensor, Tensor]:
        """Each row's -log p[target] (N,) and its gradient (N, H), both wide. No row is ignored."""

    def topk(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, k: int, pack: Pack
    ) -> tuple[Tensor, Tensor]:
        """For k up to `rules.MOST_K`."""

    def sample(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, scale: float, uniform: Tensor, pack: Pack
    ) -> tuple[Tensor, Tensor]: ...


class Attention(NamedTuple):
    """At each step, softmax(score · tanh(keys + query)) @ values is added to the projected input."""

    keys: Tensor  # (B, S, A)
    values: Tensor  # (B, S, 3H)
    score: Tensor  # (A,)
    lengths: Tensor  # (B,) int64: the positions in use, taken as at least 1 and at most S
    # (B,) int64: packed sequence b attends to row order[b] of the above. A backward pass needs a permutation;
    # without one the above may have any number of rows.
    order: Tensor


class Scan(NamedTuple):
    """A teacher-forced recurrence. Rows are packed as in a PackedSequence."""

    outputs: Tensor  # (N, H)
    last: Tensor  # (B, H): each sequence's state after the last step that it ran
    weights: Tensor  # (N, S) float32: of the attention, zero past a length; S is 0 without it
    previous: Tensor  # (N, H): the state that entered each step
    gates: Tensor  # (N, 4H + A): reset, update, candidate, the candidate's recurrent term; the query

    @classmethod
    def empty(cls, projected: Tensor, state: Tensor, weight: Tensor, keys: Tensor | None) -> "Scan":
        rows, width, new = projected.shape[0], state.shape[1], projected.new_empty
        weights = new(rows, 0 if keys is None else keys.shape[1], dtype=torch.float32)
        return cls(
            new(rows, width), new(state.shape), weights, new(rows, width), new(rows, weight.shape[0] + width)
        )


class ScanGradients(NamedTuple):
    projected: Tensor  # (N, 3H)
    recurrent: Tensor  # (N, 3H + A): of previous @ weight.T + bias
    state: Tensor  # (B, H)
    keys: Tensor  # (B, S, A); (B, 0, 0) without attention
    score: Tensor  # (B, A) float32, to be summed over B

    @classmethod
    def empty(cls, outputs: Tensor, last: Tensor, weight: Tensor, keys: Tensor | None) -> "ScanGradients":
        (rows, width), batch, new = outputs.shape, last.shape[0], weight.new_empty
        d_keys = new((batch, 0, 0) if keys is None else keys.shape)
        d_score = new(batch, d_keys.shape[2], dtype=torch.float32)
        return cls(new(rows, 3 * width), new(rows, weight.shape[0]), new(batch, width), d_keys, d_score)


class Cell(NamedTuple):
    """An nn.GRUCell's parameters in the compute dtype, with zeros for absent biases."""

    weight_ih: Tensor  # (3H, D)
    weight_hh: Tensor  # (3H, H)
    bias_ih: Tensor  # (3H,)
    bias_hh: Tensor  # (3H,)


class Trace(NamedTuple):
    """A soft rollout. Everything is zero in the steps that a row did not run."""

    outputs: Tensor  # (T, B, D): `expected`, or E[top] if straight-through; the next step's input
    top: Tensor  # (T, B) int64
    lengths: Tensor  # (B,) int64: the steps that each row ran, its end word's included
    states: Tensor  # (T, B, H): after each step
    noisy: Tensor  # (T, B, H): states + noise, which is the sweep's `hidden`
    gates: Tensor  # (T, B, 4H): as in Scan
    expected: Tensor  # (T, B, D) float32: this and the next two as in Soft
    offset: Tensor  # (T, B, D) float32
    lse: Tensor  # (T, B) float32

    @classmethod
    def empty(cls, first_input: Tensor, noise: Tensor) -> "Trace":
        (steps, batch, hidden), width, new = noise.shape, first_input.shape[1], first_input.new_empty
        return cls(
            outputs=new(steps, batch, width),
            top=new(steps, batch, dtype=torch.int64),
            lengths=new(batch, dtype=torch.int64),
            states=new(steps, batch, hidden),
            noisy=new(steps, batch, hidden),
            gates=new(steps, batch, 4 * hidden),
            expected=new(steps, batch, width, dtype=torch.float32),
            offset=new(steps, batch, width, dtype=torch.float32),
            lse=new(steps, batch, dtype=torch.float32),
        )


class TraceGradients(NamedTuple):
    """Zero in the steps that a row did not run. The op makes the parameters' gradients from these."""

    projected: Tensor  # (T, B, 3H): of input @ weight_ih.T + bias_ih
    recurrent: Tensor  # (T, B, 3H): of state @ weight_hh.T + bias_hh
    outputs: Tensor  # (T, B, D): the upstream gradient plus what the next step fed back
    first_input: Tensor  # (B, D)
    state: Tensor  # (B, H)

    @classmethod
    def empty(cls, state: Tensor, grad: Tensor) -> "TraceGradients":
        (steps, batch, width), new = grad.shape, state.new_empty
        gates = steps, batch, 3 * state.shape[1]
        return cls(new(gates), new(gates), new(steps, batch, width), new(batch, width), new(state.shape))


class Recurrences(Protocol):
    """GRU loops over time, in float32, bfloat16 or float16. Unmarked tensors are in the compute dtype."""

    def scan(
        self,
        projected: Tensor,
        sizes: Tensor,
        state: Tensor,
        weight: Tensor,
        bias: Tensor,
        reverse: bool,
        attention: Attention | None,
    ) -> Scan:
        """Run the cell over `projected` (N, 3H), the inputs' share of the gates, from `state` (B, H).

        `sizes` is a PackedSequence's batch_sizes, on the CPU. `weight` (3H + A, H) and `bias` (3H + A,) map
        a state to its share of the gates, followed by the attention's query. With `reverse` each sequence
        runs from its last step to its first.
        """

    def scan_backward(
        self,
        scan: Scan,
        sizes: Tensor,
        weight: Tensor,
        reverse: bool,
        attention: Attention | None,
        grad_outputs: Tensor,
        grad_last: Tensor,
        grad_weights: Tensor,
    ) -> ScanGradients:
        """The three upstream gradients are shaped and typed as their fields of `scan`.

        Of `scan`, only `weights`, `previous` and `gates` are read.
        """

    def rollout(
        self,
        first_input: Tensor,
        state: Tensor,
        cell: Cell,
        tables: Tables,
        noise: Tensor,
        lengths: Tensor,
        straight_through: bool,
        end_id: int,
        pack: Pack | None,
        record: Tensor,
    ) -> Trace:
        """Feed each step's embedding back as the next input, from `first_input` (B, D) and `state` (B, H).

        `noise` (T, B, H) is already scaled. `lengths` (B,) int64 lies in 0..T. A row also stops after the
        step whose top word is `end_id`; -1 means none. With a `pack`, `record` (T, B,
        `PackedSweeps.record_size`) is new float32 memory, which is the one argument that is written.
        """

    def rollout_backward(
        self,
        trace: Trace,
        state: Tensor,
        cell: Cell,
        tables: Tables,
        grad: Tensor,
        pack: Pack | None,
        record: Tensor,
    ) -> TraceGradients:
        """`grad` (T, B, D) is the gradient of `trace.outputs`; it is not read past a row's length."""
