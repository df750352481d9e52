import copy

import pytest
import torch

from aelfast.optim.gradients import gradient_norm
from aelfast.runs.config import StageConfig
from aelfast.training.optimizer import Optimizer


@pytest.mark.parametrize("kind", ["adam", "sgd"])
@pytest.mark.parametrize("clip", [0.01, 1000.0])
@pytest.mark.parametrize("kept", [False, True])
def test_the_optimiser_equals_clipping_and_a_plain_step(kind, clip, kept):
    torch.manual_seed(0)
    ours = torch.nn.Sequential(torch.nn.Embedding(50, 6, sparse=True), torch.nn.Linear(6, 3))
    plain = copy.deepcopy(ours)
    plain[0].sparse = False
    optimizer = Optimizer(
        ours.parameters(), 0.1, StageConfig(optimizer=kind, clip=clip), [ours[0].weight] if kept else []
    )
    stock = (torch.optim.Adam if kind == "adam" else torch.optim.SGD)(plain.parameters(), lr=0.05)
    for scale, ids in zip([1, 30, 0.1, 5], torch.randint(50, (4, 20)), strict=True):
        for network in (ours, plain):
            (scale * network(ids).square().mean()).backward()
        optimizer.step(gradient_norm(optimizer.parameters), 0.5, torch.tensor(False))
        optimizer.zero_grad()
        optimizer.catch_up()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), clip)
        stock.step()
        stock.zero_grad()
    torch.testing.assert_close(ours.state_dict(), plain.state_dict(), rtol=1e-4, atol=1e-5)


def test_an_unused_words_momentum_ends_at_zero_and_is_never_denormal():
    table = torch.nn.Embedding(2, 3, sparse=True)
    optimizer = Optimizer(table.parameters(), 1e-3, StageConfig(), [table.weight])
    for step in range(1000):
        table(torch.tensor([min(step, 1)])).sum().backward()
        optimizer.step(gradient_norm(optimizer.parameters), 1.0, torch.tensor(False))
        optimizer.zero_grad()
        momentum = optimizer.states[table.weight]["exp_avg"][0, 0]
        assert momentum == 0 or momentum > torch.finfo().tiny
    assert momentum == 0
