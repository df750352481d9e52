"""Packed tables keep the accuracy rule whether they suit the shortcut or not."""

import copy

import pytest
import torch
from torch import nn

import aelfast
from aelfast.nn.packed_tables import freeze
from tests.accuracy import assert_accurate, check_against_formula, with_gradients
from tests.ops.test_recurrence_accuracy import plain_rollout
from tests.paths import assert_int8, int8_share, multiplies_bf16_and_int8, start_counting
from tests.tables import HIDDEN, KINDS, WIDTH, make_tables

WORDS = 14_001  # Enough tiles for some to go unaudited.
ROLLOUT = "rollout", "rollout_backward"
# The kinds of table on which a kernel may leave all its rows to the dense sweep.
UNSUITED = {
    **dict.fromkeys(ROLLOUT, ("shuffled", "no bias", "spike", "flat", "loud tail", "quiet head")),
    **dict.fromkeys(("packed_topk", "packed_sample"), ("shuffled", "no bias")),
    "packed_loss": ("shuffled", "no bias", "spike"),
}


def make_decoder(kind, device="cpu", dtype=torch.bfloat16, words=WORDS, **options):
    weight, embedding, bias = make_tables(kind, words)
    projection = nn.Linear(HIDDEN, words, bias=kind != "no bias").requires_grad_(False)
    projection.load_state_dict({"weight": weight, "bias": bias}, strict=False)
    parts = nn.GRUCell(WIDTH, HIDDEN), projection, nn.Embedding.from_pretrained(embedding)
    return aelfast.nn.AELDecoder(*parts, noise_std=0.25, **options).to(device, dtype)


def inputs(batch, device="cpu", dtype=torch.bfloat16):
    return [torch.randn(batch, size).to(device, dtype) for size in (WIDTH, HIDDEN)]


def needs_shortcut(device="cpu"):
    if device == "cpu" and not multiplies_bf16_and_int8():
        pytest.skip("the other back ends take the shorter tests of test_int8_packed.py")
    start_counting()


def assert_took_shortcut(device, kind, *names):
    """Where a back end has the shortcut, these kernels tried it, and took it if the tables suit it."""
    if device == "cpu" and multiplies_bf16_and_int8():
        for name in names:
            assert_int8(name, kind not in UNSUITED[name])


def check(decoder, tensors, steps, lengths=None, packed=None):
    packed, like = packed or decoder.packed(), tensors[0]

    def ours(*tensors):
        torch.manual_seed(1)
        return packed.rollout(*tensors, steps, lengths)

    found = ours(*tensors)
    torch.manual_seed(1)
    noise = torch.randn(steps, len(like), HIDDEN, dtype=like.dtype, device=like.device) * 0.25
    wide = copy.deepcopy(decoder).double()
    assert_accurate(
        with_gradients(lambda *x: ours(*x).embeddings, tensors),
        with_gradients(lambda *x: plain_rollout(decoder, *x, noise, found), tensors),
        with_gradients(lambda *x: plain_rollout(wide, *x, noise, found), tensors, torch.float64),
    )
    return found


@pytest.mark.parametrize("kind", KINDS)
def test_any_tables(device, kind):
    needs_shortcut(device)
    for batch, steps in ((131, 1), (9, 3)):
        check(make_decoder(kind, device), inputs(batch, device), steps)
    assert_took_shortcut(device, kind, *ROLLOUT)


@pytest.mark.parametrize("hard", [False, True])
def test_settings_carry_over(device, hard):
    commonest = int(make_decoder("long-tailed").projection.bias.argmax())
    decoder = make_decoder("long-tailed", device, temperature=0.8, straight_through=hard, end_id=commonest)
    start_counting()
    found = check(decoder, inputs(20, device), 4, torch.arange(20) % 5)
    assert_took_shortcut(device, "long-tailed", *ROLLOUT)
    assert (found.lengths.cpu() < torch.arange(20) % 5).any()
    for words, length in zip(found.words.tolist(), found.lengths.tolist(), strict=True):
        assert commonest not in words[: max(length - 1, 0)]
        assert not any(words[length:])


@pytest.mark.parametrize(
    "part", ["weight_by_word", "weight_by_column", "embedding_by_word", "embedding_by_column"]
)
def test_every_table_of_bytes_is_used(part):
    needs_shortcut()
    packed, tensors = make_decoder("long-tailed").eval().packed(), inputs(20)
    before = with_gradients(lambda *x: packed(*x, 1), tensors)[-1]
    tiles = getattr(packed.tables._pack, part)
    tiles[0] = tiles[1]
    assert not with_gradients(lambda *x: packed(*x, 1), tensors)[-1].equal(before)


@pytest.mark.parametrize("kind", ["clustered", "clustered far out"])
def test_the_audit_catches_a_forecast_that_sees_no_risk(kind):
    needs_shortcut()
    decoder = make_decoder(kind)
    packed, tensors = decoder.packed(), inputs(20)
    check(decoder, tensors, 3, packed=packed)
    assert int8_share("rollout") == 1
    for stats in (packed.tables._pack.weight_stats, packed.tables._pack.embedding_stats):
        stats[:, 3] = 0
    check(decoder, tensors, 3, packed=packed)


@pytest.mark.parametrize("words", [24_000, 45_000])
def test_every_tile_is_audited_in_turn(words):
    """The last tiles are too light to be visited but by the audit, whose period here is 7 and 14 tiles."""
    needs_shortcut()
    packed, tensors = make_decoder("steep", words=words).eval().packed(), inputs(8)
    with torch.no_grad():
        before, noticed = packed(*tensors, 14), []
        for scales in packed.tables._pack.embedding_by_column[-14:, :WIDTH]:
            scales *= 2.0**100
            noticed.append(packed(*tensors, 14).ne(before).any(2).any(0))
            scales /= 2.0**100
    assert all(steps.any() for steps in noticed)
    assert not all(steps[0] for steps in noticed)


@pytest.mark.parametrize("seed", range(2))
def test_single_rows_on_tables_of_low_rank(seed):
    """Their errors lie in three directions, and so scatter widely from one row to the next."""
    needs_shortcut()
    torch.manual_seed(seed)
    words, rows, steps = 24_000, 60, 6
    weight, embedding = (
        torch.randn(2, words, 3) @ torch.randn(2, 3, 64) / 3**0.5 + torch.randn(2, words, 64) / 20
    )
    projection = nn.Linear(64, words).requires_grad_(False)
    projection.load_state_dict({"weight": weight / 5, "bias": -1.4 * torch.arange(1.0, words + 1).log()})
    parts = nn.GRUCell(64, 64), projection, nn.Embedding.from_pretrained(embedding)
    decoder, tensors = aelfast.nn.AELDecoder(*parts).bfloat16().eval(), torch.randn(2, rows, 64).bfloat16()
    packed, wide = decoder.packed(), copy.deepcopy(decoder).double()
    found, noise = decoder.rollout(*tensors, steps), torch.zeros(steps, rows, 64).bfloat16()

    def one_by_one(fed, state):
        return torch.cat([packed(*row, steps) for row in zip(fed.split(1), state.split(1), strict=True)])

    results = (
        with_gradients(one_by_one, tensors),
        with_gradients(lambda *x: plain_rollout(decoder, *x, noise, found), tensors),
        with_gradients(lambda *x: plain_rollout(wide, *x, noise, found), tensors, torch.float64),
    )
    for row in range(rows):
        assert_accurate(*([part[row] for part in result] for result in results), f"row {row}")
    assert min(map(int8_share, ROLLOUT)) > 0.8


def projection_problem(kind, device, rows):
    """A packed layer, rows for it, and their log-softmax as a function of the rows."""
    needs_shortcut(device)
    weight, _, bias = (table.to(device, torch.bfloat16) for table in make_tables(kind, WORDS))
    output = freeze(weight, bias)
    assert isinstance(output, aelfast.PackedTables) == (device == "cpu")
    hidden = (torch.randn(rows, HIDDEN) * 0.5).to(weight)
    return output, hidden, lambda x: nn.functional.linear(x, weight.to(x), bias.to(x)).log_softmax(1)


@pytest.mark.parametrize("kind", KINDS)
def test_top_k_of_any_tables(device, kind):
    output, hidden, log_softmax = projection_problem(kind, device, 131)
    log_probs, ids = output.topk(hidden, 9)
    exact, stock = log_softmax(hidden.double()), log_softmax(hidden).topk(9)
    best = exact.topk(9).values
    torch.testing.assert_close(exact.gather(1, ids), best, rtol=1e-5, atol=1e-4)
    assert (ids.sort().values.diff() > 0).all()
    assert_accurate([log_probs], [stock.values], [best])
    alone = output.topk(hidden[77:78], 9)
    assert alone[0].equal(log_probs[77:78]) and alone[1].equal(ids[77:78])
    assert_took_shortcut(device, kind, "packed_topk")


@pytest.mark.parametrize("kind", KINDS)
def test_samples_of_any_tables(device, kind):
    """Each word is drawn where the exact cumulative probability, in the pack's order, passes its number."""
    output, hidden, log_softmax = projection_problem(kind, device, 131)
    uniform = 1 - torch.rand(len(hidden), dtype=torch.float64, device=device) ** 3  # Often in the tail.
    banned = [int(log_softmax(hidden).float().exp().sum(0).argmax()), 5]
    log_probs, ids = output.sample(hidden, temperature=1.25, uniform=uniform, banned=banned)

    def tempered(rows):
        return (
            log_softmax(rows).index_fill(1, torch.tensor(banned, device=device), -torch.inf) / 1.25
        ).log_softmax(1)

    exact, order = (
        tempered(hidden.double()),
        torch.arange(WORDS, device=device) if output.order is None else output.order,
    )
    chosen = exact.gather(1, ids[:, None])[:, 0]
    ends = exact.exp()[:, order].cumsum(1).gather(1, order.argsort()[ids, None])[:, 0]
    assert ((ends - chosen.exp() - 3e-3 <= uniform) & (uniform <= ends + 3e-3)).all()
    assert_accurate([log_probs], [tempered(hidden).gather(1, ids[:, None])[:, 0]], [chosen])
    assert_took_shortcut(device, kind, "packed_sample")


@pytest.mark.parametrize("kind", KINDS)
def test_the_loss_on_any_tables(device, kind):
    output, hidden, log_softmax = projection_problem(kind, device, 131)
    probabilities = log_softmax(hidden.double()).exp()
    for targets in (probabilities.multinomial(1), probabilities.argmax(1, keepdim=True)):
        check_against_formula(
            lambda x, targets=targets: output.cross_entropy(x, targets[:, 0], reduction="none"),
            lambda x, targets=targets: -log_softmax(x).gather(1, targets)[:, 0],
            [hidden],
        )
    assert_took_shortcut(device, kind, "packed_loss")


def test_a_nan_stays_in_its_row_of_a_projection(device):
    output, hidden, _ = projection_problem("long-tailed", device, 3)
    hidden[1, 0] = torch.nan
    chosen = output.topk(hidden, 1), output.sample(hidden, banned=[0])
    assert all(0 <= word < WORDS for _, ids in chosen for word in ids.flatten().tolist())
    losses = with_gradients(lambda x: output.cross_entropy(x, chosen[1][1], reduction="none"), [hidden])
    for result in (chosen[0][0], chosen[1][0], *losses):
        assert result.isnan().view(3, -1).any(1).tolist() == [False, True, False]
    assert_took_shortcut(device, "long-tailed", "packed_topk", "packed_sample")


def test_float32_stays_exact(device):
    check(make_decoder("long-tailed", device, torch.float32), inputs(5, device, torch.float32), 3)


def test_a_nan_stays_in_its_row(device):
    packed, (fed, state) = make_decoder("long-tailed", device).packed(), inputs(5, device)
    start_counting()
    with_gradients(lambda *x: packed(*x, 3), [fed, state])
    assert_took_shortcut(device, "long-tailed", *ROLLOUT)
    state[2, 0] = torch.nan
    for result in with_gradients(lambda *x: packed(*x, 3), [fed, state]):
        assert result.isnan().flatten(1).any(1).tolist() == [False, False, True, False, False]


def test_a_pack_is_a_snapshot_that_shares_the_cell():
    decoder, tensors = make_decoder("long-tailed", dtype=torch.float32).eval(), inputs(5, dtype=torch.float32)
    with torch.autocast("cpu"):
        packed = decoder.packed()
        before = packed(*tensors, 2)
        for table in (*decoder.projection.parameters(), decoder.embedding.weight):
            table.data.neg_()
        assert torch.equal(packed(*tensors, 2), before)
        assert torch.equal(copy.deepcopy(packed)(*tensors, 2), before)
    before.sum().backward()
    assert decoder.cell.weight_hh.grad.any()
    assert list(packed.state_dict()) == [f"cell.{name}" for name in decoder.cell.state_dict()]
    torch.testing.assert_close(packed.float()(*tensors, 2), before.float(), rtol=0.05, atol=0.05)


def test_the_end_word_can_be_changed_after_packing():
    packed, tensors = make_decoder("long-tailed").eval().packed(), inputs(5)
    packed.end_id = int(packed.rollout(*tensors, 3).words[0, 0])
    assert packed.rollout(*tensors, 3).lengths[0] == 1


def test_compiles():
    packed, tensors = make_decoder("long-tailed", end_id=7).eval().packed(), inputs(5)
    compiled = torch.compile(packed, fullgraph=True, backend="aot_eager")
    start_counting()
    found = with_gradients(lambda *x: compiled(*x, 3), tensors)
    assert_took_shortcut("cpu", "long-tailed", *ROLLOUT)
    torch.testing.assert_close(found, with_gradients(lambda *x: packed(*x, 3), tensors))


def test_tables_that_need_gradients_are_refused():
    decoder = make_decoder("flat")
    decoder.projection.bias.requires_grad_()
    with pytest.raises(ValueError, match="requires_grad_"):
        decoder.packed()
