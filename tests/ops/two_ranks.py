"""One of two processes, whose averaged gradients must be those of one process on all the rows."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from tests.ops.subjects import HIDDEN, KINDS, WORDS, Subject, rows


class Model(nn.Module):
    """A subject whose tables are also the input's embedding."""

    def __init__(self, kind):
        super().__init__()
        self.subject = Subject(kind, tied=True)
        self.words = nn.Embedding(WORDS, HIDDEN)
        self.words.weight = next(
            (p for p in self.subject.parameters() if p.shape == (WORDS, HIDDEN)), self.words.weight
        )

    def forward(self, ids):
        return self.subject(self.words(ids)).sum()


def main(store, rank):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    mesh, ids = init_device_mesh("cpu", (2,)), torch.arange(6) * 7
    for kind in KINDS:
        alone, replicated, sharded = (Model(kind) for _ in range(3))
        (alone(ids) / 2).backward()
        wrapped = DistributedDataParallel(replicated)
        wrapped(ids[rank::2]).backward()
        fully_shard(sharded, mesh=mesh)(ids[rank::2]).backward()
        expected = [parameter.grad for parameter in alone.parameters()]
        for found in (
            [p.grad for p in replicated.parameters()],
            [p.grad.full_tensor() for p in sharded.parameters()],
        ):
            torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    for kind in ("embedding", "decoder", "losses", "attention"):
        alone, sharded, x = Subject(kind), Subject(kind), rows(6)
        (alone(x).sum() / 2).backward()
        for layer in sharded.inner.children():
            fully_shard(layer, mesh=mesh)
        fully_shard(sharded, mesh=mesh)(x[rank::2]).sum().backward()
        found = [p.grad.full_tensor() for p in sharded.parameters()]
        torch.testing.assert_close(found, [p.grad for p in alone.parameters()], rtol=1e-4, atol=1e-4)
    dist.barrier()
    os._exit(0)  # gloo's threads can abort an orderly exit.


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
