"""A linear layer for inputs whose number of rows changes at every step."""

from torch import Tensor, nn

from aelfast.ops._checks import autocast
from aelfast.ops.linear import linear


class Linear(nn.Linear):
    """nn.Linear on our kernel. On a CPU, torch compiles a bfloat16 matmul anew for each shape."""

    def forward(self, input: Tensor) -> Tensor:
        rows = autocast(input.reshape(-1, self.in_features))
        output = linear(rows, autocast(self.weight), autocast(self.bias))
        return output.view(*input.shape[:-1], self.out_features)
