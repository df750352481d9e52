"""The CUDA scan and rollout, through the ops."""

from functools import partial

import pytest
import torch
from torch import nn

from aelfast import kernels
from aelfast.kernels.gpu import tilings
from aelfast.kernels.interface import Options
from aelfast.nn import AELDecoder
from aelfast.ops.linear import linear
from tests.accuracy import check_against_formula, with_gradients
from tests.gpu.checks import (
    DTYPES,
    check_rollout,
    check_scan,
    normal,
    rollout_inputs,
    run_rollout,
    scan_problem,
)
from tests.gpu.conftest import EMULATED


def ragged(batch, steps):
    return sorted((1 + index * 7 % steps for index in range(batch)), reverse=True)


@pytest.mark.parametrize("reverse", [False, True], ids=["forward", "reverse"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_scan_with_several_sequences_to_a_block(device, dtype, reverse):
    check_scan(ragged(2 * tilings.card(device.index).processors + 1, 4), 21, dtype, device, reverse=reverse)


def test_scan_with_more_blocks_than_processors(device):
    check_scan(ragged(8 * tilings.card(device.index).processors + 3, 3), 70, torch.bfloat16, device)


@pytest.mark.parametrize(
    ("dtype", "hidden"), [(torch.bfloat16, 200), (torch.float32, 200), (torch.float16, 304)], ids=str
)
def test_scan_with_weights_in_registers_shared_memory_and_l2(device, dtype, hidden):
    check_scan([3, 2], hidden, dtype, device)


def test_scan_with_more_steps_than_one_upload_holds(device):
    check_scan([258], 1, torch.float32, device)


@pytest.mark.parametrize(("dtype", "reverse"), [*zip(DTYPES, [True, False, False], strict=True)], ids=str)
def test_attention(device, dtype, reverse):
    lengths = ragged(tilings.card(device.index).processors + 2, 3)
    check_scan(
        lengths, 19, dtype, device, attention_width=35, positions=37 if reverse else 5, reverse=reverse
    )


def test_attention_at_the_papers_widths(device):
    check_scan([2, 2, 1, 1, 1, 1, 1], 256, torch.bfloat16, device, attention_width=256, positions=3)


def test_attention_to_a_memory_too_long_for_shared_memory(device, pretend):
    """Not even the energies fit. Only the emulated scan believes in the smaller card."""
    pretend(shared_bytes=1024)
    check_scan([2, 1], 3, torch.float32, device, attention_width=9, positions=260 if EMULATED else 60_000)


@pytest.mark.parametrize("width", [7, 12])
def test_a_projection_on_padded_rows(device, monkeypatch, width):
    like = torch.empty(0, dtype=torch.bfloat16, device=device)
    inputs = [
        normal(*shape, like=like) for shape in ((65_536 if like.is_cuda else 9, width), (384, width), (384,))
    ]
    if EMULATED:
        monkeypatch.setattr(kernels, "takes_linear", lambda *_: False)
        monkeypatch.setattr(kernels, "pads_linear", lambda *_: True)
    assert kernels.pads_linear(inputs[0], 384)
    check_against_formula(linear, nn.functional.linear, inputs)


def test_scan_takes_any_strides_and_keeps_a_nan_in_its_sequence(device):
    batch = 2 * tilings.card(device.index).processors
    inputs, ours, _ = scan_problem([2] * batch, 8, torch.bfloat16, device, 8, 3)
    clean = with_gradients(ours, inputs)
    inputs[0][0, 3] = torch.nan
    spoilt = with_gradients(ours, [tensor.repeat_interleave(2, -1)[..., ::2] for tensor in inputs])
    for index in (0, 1, 3, 4):  # Outputs, last states, and the gradients of the inputs and first states.
        before, after = (results[index].view(-1, batch, clean[index].shape[1]) for results in (clean, spoilt))
        assert after[:, 1:].equal(before[:, 1:]) and after[:, 0].isnan().any()


@pytest.mark.parametrize(("dtype", "hard"), [*zip(DTYPES, [True, False, True], strict=True)], ids=str)
def test_rollout_with_lengths_and_an_end_word(device, dtype, hard):
    inputs, noise = rollout_inputs(11, 3, 150, 21, 35, dtype, device)
    lengths = torch.tensor([3, 0, 2, 3, 3, 1, 3, 3, 0, 3, 2], device=device)
    ran = check_rollout(inputs, noise, lengths, hard, end_id=0, options=Options(1.5))
    assert (ran < lengths).any() and (ran == 3).any()


def test_rollout_with_gumbel_noise(device):
    inputs, noise = rollout_inputs(5, 3, 90, 20, 12, torch.bfloat16, device)
    options = Options(0.8, seeds=torch.randint(2**62, (3, 5)).to(device))
    assert kernels.takes_rollout(device, torch.bfloat16, 20, 12, options)
    check_rollout(inputs, noise, torch.tensor([3, 1, 0, 3, 2], device=device), True, options=options)


def test_rollout_at_the_papers_widths(device):
    inputs, noise = rollout_inputs(3, 2, 100, 200, 300, torch.bfloat16, device)
    check_rollout(inputs, noise, torch.tensor([2, 1, 2], device=device))


def test_a_packed_rollout_is_an_exact_copy(device):
    cell, projection, embedding = nn.GRUCell(12, 20), nn.Linear(20, 90), nn.Embedding(90, 12)
    decoder = AELDecoder(cell, projection, embedding).requires_grad_(False).to(device, torch.bfloat16)
    inputs = [normal(3, width, like=cell.weight_ih) for width in (12, 20)]
    plain, packed = (with_gradients(partial(each, steps=2), inputs) for each in (decoder, decoder.packed()))
    assert all(map(torch.equal, plain, packed))


def test_rollout_with_more_splits_than_a_merge_reads_at_once(device, pretend):
    pretend(processors=170)
    inputs, noise = rollout_inputs(1, 1, 170 * 64, 8, 8, torch.bfloat16, device, "flat")
    inputs[8][-100] = 8
    check_rollout(inputs, noise, torch.tensor([1], device=device))


def test_rollout_splits_the_vocabulary_anew_as_rows_finish(device, pretend):
    pretend(processors=10)
    inputs, noise = rollout_inputs(131, 3, 330, 16, 12, torch.float16, device, "sharp")
    check_rollout(inputs, noise, torch.tensor([1] * 128 + [2, 1, 2], device=device))


def test_rollout_sees_tables_that_changed_or_moved_without_a_new_graph(device):
    from aelfast.kernels.gpu.extension import module

    inputs, noise = rollout_inputs(2, 2, 40, 8, 8, torch.float16, device)
    lengths = torch.tensor([2, 2], device=device)
    first = run_rollout(inputs, noise, lengths)[0]
    kept, graphs = first.clone(), module.cached_graphs()
    inputs[6].neg_()
    inputs[7] = inputs[7].flip(0)
    assert not run_rollout(inputs, noise, lengths)[0].equal(first)
    assert first.equal(kept) and module.cached_graphs() == graphs
    check_rollout(inputs, noise, lengths)


def test_rollout_keeps_a_nan_in_its_row(device):
    inputs, noise = rollout_inputs(3, 2, 40, 8, 8, torch.bfloat16, device)
    lengths = torch.tensor([2, 2, 2], device=device)
    clean = run_rollout(inputs, noise, lengths, hard=True)[0]
    inputs[1][1, 3] = torch.nan
    outputs, words, _ = run_rollout(inputs, noise, lengths, hard=True)
    assert outputs[:, ::2].equal(clean[:, ::2]) and outputs[:, 1].isnan().all()
    assert ((words >= 0) & (words < 40)).all()


@pytest.mark.skipif(not EMULATED, reason="test_card.py captures on a real stream")
def test_rollout_joins_the_callers_capture(device, monkeypatch):
    from aelfast.kernels.gpu import extension
    from tests.gpu.emulation import runtime

    inputs, noise = rollout_inputs(2, 2, 40, 8, 8, torch.float16, device)
    lengths, call, pool = torch.tensor([2, 1], device=device), extension.call, []
    # A real capture's memory pool keeps its temporaries.
    monkeypatch.setattr(extension, "call", lambda *args, **named: pool.append(named) or call(*args, **named))
    runtime().host_capture(True)
    outputs = run_rollout(inputs, noise, lengths)[0]
    runtime().host_capture(False)
    assert not outputs.any()
    noise.neg_()
    runtime().host_replay()
    assert outputs.equal(run_rollout(inputs, noise, lengths)[0])


def test_a_refused_launch_raises(device):
    from aelfast.kernels.gpu.extension import module

    with pytest.raises(RuntimeError, match="CUDA error in cudaSetDevice"):
        module.scan_forward({"dtype": 0, "device": 4096, "stream": 0})
