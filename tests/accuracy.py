"""The accuracy rule, and the inputs on which it is tried."""

import torch

SHAPES = ("flat", "long-tailed", "sharp")


def error(result, exact):
    gap = (result.detach().cpu().double() - exact.detach().cpu()).norm()
    return float(gap / exact.detach().norm()) if gap != 0 else 0.0


def assert_accurate(ours, stock, exact, label=""):
    """Against float64, each result errs by at most twice what stock PyTorch does, or by 1e-5."""
    for index, (mine, theirs, truth) in enumerate(zip(ours, stock, exact, strict=True)):
        assert mine.shape == truth.shape, f"{label} result {index}: {mine.shape} for {truth.shape}"
        found, allowed = error(mine, truth), max(1e-5, 2 * error(theirs, truth))
        assert found <= allowed, f"{label} result {index}: error {found:.3g}, allowed {allowed:.3g}"


def problem(
    rows=5, words=1003, hidden=200, width=300, shape="long-tailed", dtype=torch.float32, device="cpu", seed=0
):
    """hidden (rows, H), weight (V, H), embedding (V, D) and bias (V,) whose softmax has the named shape."""
    generator = torch.Generator().manual_seed(seed)

    def normal(*size):
        return torch.randn(size, generator=generator)

    spread = {"flat": 0.1, "long-tailed": 2.0, "sharp": 12.0}[shape]
    zipf = -torch.arange(1.0, words + 1).log()
    tensors = (
        normal(rows, hidden),
        normal(words, hidden) * spread / hidden**0.5,
        normal(words, width),
        zipf if shape == "long-tailed" else normal(words) * 0.1,
    )
    return [tensor.to(device, dtype) for tensor in tensors]


def with_gradients(function, inputs, dtype=None, seed=1):
    """The outputs of `function`, then its inputs' gradients under random upstream gradients."""
    leaves = [tensor.detach().to(dtype or tensor.dtype).requires_grad_() for tensor in inputs]
    outputs = function(*leaves)
    outputs = list(outputs) if isinstance(outputs, tuple | list) else [outputs]
    generator = torch.Generator().manual_seed(seed)
    # Multiples of 1/32 are the same numbers in every dtype.
    upstream = [
        (torch.randn(out.shape, generator=generator).clamp(-4, 4) * 32).round().div(32).to(out)
        for out in outputs
    ]
    return outputs + list(torch.autograd.grad(outputs, leaves, upstream, materialize_grads=True))


def check_against_formula(ours, formula, inputs, label=""):
    """Hold `ours` and all its gradients to the rule, with `formula` as both stock and float64."""
    assert_accurate(
        with_gradients(ours, inputs),
        with_gradients(formula, inputs),
        with_gradients(formula, inputs, torch.float64),
        label,
    )
