"""The processes that train together. With one process, every method here is a plain call."""

import atexit
import gc
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import numpy as np
import torch

# Imported after the process group exists, this module would keep it alive in default arguments; see `_leave`.
import torch.distributed.nn
from accelerate import Accelerator, DistributedDataParallelKwargs, PartialState
from accelerate.utils import broadcast_object_list, gather_object
from torch import Tensor, nn
from tqdm import tqdm

from aelfast import kernels
from aelfast.errors import UserError
from aelfast.optim.gradients import coalesce
from aelfast.runs.config import MachineConfig
from aelfast.terminal import say

T = TypeVar("T")
R = TypeVar("R")

Losses = dict[str, Tensor]


class Cluster:
    def __init__(self, config: MachineConfig) -> None:
        on_cpu = config.device == "cpu" or not torch.cuda.is_available()
        self.accelerator = Accelerator(
            # Accelerate holds this for the life of the process, so it is set only where a launcher needs it.
            cpu=on_cpu and "RANK" in os.environ,
            mixed_precision="no",  # `autocast` below also covers validation and sampling
            # Adversarial stages train different networks on different steps.
            kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=True)],
        )
        self.device: torch.device = torch.device("cpu") if on_cpu else self.accelerator.device
        self.rank: int = self.accelerator.process_index
        self.size: int = self.accelerator.num_processes
        self.is_main = self.rank == 0
        self.parts = max(config.accumulate, self.accelerator.gradient_accumulation_steps)
        self.cuda_graphs = config.cuda_graphs and self.device.type == "cuda" and self.size == self.parts == 1
        if self.size > 1:
            atexit.register(_leave)
        auto = config.precision == "auto"
        self.dtype: torch.dtype = kernels.precision(self.device) if auto else getattr(torch, config.precision)
        self.tolerance = kernels.tolerance(self.device, config.precision)

    def describe(self) -> str:
        processes = f", {self.size} processes" if self.size > 1 else ""
        precision = kernels.describe_precision(self.device, self.dtype, self.tolerance)
        back_end = kernels.describe(self.device)
        return f"device {self.device.type}{processes}, precision {precision}, back end {back_end}"

    def say(self, message: str) -> None:
        if self.is_main:
            with tqdm.external_write_mode():
                say(message)

    def autocast(self) -> AbstractContextManager[Any]:
        # A cast that was cached while sampling without gradients would be reused without them.
        enabled = self.dtype != torch.float32
        return torch.autocast(self.device.type, torch.bfloat16, enabled=enabled, cache_enabled=False)

    def seed(self, *place: int) -> None:
        """Make torch's random numbers a function of `place`, so that no checkpoint holds their state."""
        seed = int(np.random.SeedSequence(place).generate_state(1, np.uint64)[0])
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def on_main(self, work: Callable[[], T]) -> T:
        """Run `work` in the main process, which alone touches the run folder. All get its result or error."""
        if self.size == 1:
            return work()
        outcome: list[Any] = [None, None]
        if self.is_main:
            try:
                outcome[0] = work()
            except (UserError, OSError) as error:
                outcome[1] = str(error)
        result, failure = broadcast_object_list(outcome)
        if failure is not None:
            raise UserError(failure)
        return result

    def map(self, work: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """`work` on each item, shared out among the processes. All get every result, in order."""
        mine = [work(item) for item in items[self.rank :: self.size]]
        shares = gather_object([mine])
        return [shares[index % self.size][index // self.size] for index in range(len(items))]

    def total(self, values: Tensor) -> Tensor:
        """The sum over the processes."""
        return self.accelerator.reduce(values, "sum") if self.size > 1 else values

    def mean_of_rows(self, gradient: Tensor) -> Tensor:
        """The mean of a sparse `gradient` over the processes. NCCL cannot reduce one, only gather."""
        gradient, accelerator = coalesce(gradient), self.accelerator
        ids = accelerator.gather(accelerator.pad_across_processes(gradient.indices()[0], pad_index=-1))
        values = accelerator.gather(accelerator.pad_across_processes(gradient.values() / self.size))
        real = ids >= 0
        return torch.sparse_coo_tensor(ids[None, real], values[real], gradient.shape, check_invariants=False)

    def sum(self, values: Tensor) -> list[float]:
        return self.total(values).tolist()

    def any(self, condition: bool) -> bool:
        """Whether `condition` holds in any process."""
        return (
            condition
            if self.size == 1
            else self.sum(torch.tensor([float(condition)], device=self.device))[0] > 0
        )


def _leave() -> None:
    """End the process group's threads while Python can still serve them. Later, they abort the process."""
    gc.collect()
    PartialState().destroy_process_group()


class Backward:
    """Runs losses forward and backward, and sums the gradients of `parameters` over the processes.

    DDP does that for all but the `tables`, whose gradients are sparse: only their touched rows are sent.
    """

    def __init__(self, cluster: Cluster, parameters: Sequence[Tensor], tables: Sequence[Tensor]) -> None:
        self.cluster, self.tables = cluster, tables
        dense = [parameter for parameter in parameters if parameter not in set(tables)]
        self.objective: nn.Module = _Objective(dense)
        if cluster.size > 1 and dense:
            self.objective = cluster.accelerator.prepare_model(self.objective)
            # Collects the wrapper of the stage before, and drops Accelerate's hold on this one.
            cluster.accelerator.free_memory()

    def __call__(self, compute: Callable[[], Losses], weight: float, *, last: bool) -> Losses:
        """Add `weight` times the gradient of `compute()["loss"]`. The `last` call of a step communicates."""
        cluster = self.cluster
        with nullcontext() if last or cluster.size == 1 else cluster.accelerator.no_sync(self.objective):
            with cluster.autocast():
                losses = self.objective(compute)
            # DDP averages over the processes, but each loss is already its share of the whole batch's.
            (losses["loss"] * (weight * cluster.size)).backward()
        if last and cluster.size > 1:
            for table in self.tables:
                table.grad = None if table.grad is None else cluster.mean_of_rows(table.grad)
        return {name: value.detach().float() * weight for name, value in losses.items()}


class _Objective(nn.Module):
    """Any loss as the forward pass of a module with `parameters`, which is what DDP watches."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        super().__init__()
        self.watched = nn.ParameterList(parameters)

    def forward(self, compute: Callable[[], Losses]) -> Losses:
        return {name: value if name == "loss" else value.detach() for name, value in compute().items()}
