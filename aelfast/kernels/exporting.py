"""Whether the program is being written out for a runtime that has none of our kernels."""

import torch


def to_onnx() -> bool:
    """Whether torch.onnx.export is tracing. Its own answer is slow, so cheaper flags come first."""
    return (torch.compiler.is_exporting() or torch.jit.is_tracing()) and torch.onnx.is_in_onnx_export()


# The exporter's second try is through torch.compile's tracer, which takes is_in_onnx_export() for False.
vars(to_onnx)["_dynamo_marked_constant"] = True
