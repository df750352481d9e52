"""CUDA tensors without a GPU. Each holds its values on the CPU, so that programs can branch on them.

torch takes them for CUDA's, so it applies CUDA's autocast rules and the package takes its GPU paths.
`FakeGpu` refuses an op that mixes devices, and notes where the host would wait for the device.
Launches are stubbed: the GPU's host code runs, and then the CPU's kernels supply the values.
test_fake.py starts the process in which this works.
"""

import traceback
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from aelfast import kernels
from aelfast.decoding.gpu import beam, replay
from aelfast.kernels import reference
from aelfast.kernels.gpu import health, launch
from aelfast.kernels.interface import Cell
from aelfast.ops import _registry
from tests.gpu.compiler import CARDS, pretend_card

aten = torch.ops.aten
COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
DEVICE = torch.device("cuda", 0)
PACKAGE = Path(kernels.__file__).parents[1]

# Their results, or their results' shapes, depend on values on the device.
WAITING = {
    aten._local_scalar_dense, aten.nonzero, aten.equal, aten.masked_select, aten.bincount,
    aten._unique2, aten.unique_dim, aten.unique_consecutive,
}  # fmt: skip
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# These take some of their tensors on the CPU.
MIXING = {aten.copy_, aten._to_copy, *INDEXING}


class DeviceAddress(int):
    pass


class Held(torch.Tensor):
    @staticmethod
    def __new__(cls, held):
        tensor = cls._make_wrapper_subclass(
            cls, held.shape, held.stride(), held.storage_offset(), dtype=held.dtype, device=DEVICE
        )
        tensor.held = held
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        raise AssertionError(f"{op} ran outside FakeGpu")

    # With these, Module.to turns a parameter into one of this class.
    def __tensor_flatten__(self):
        return ["held"], None

    @staticmethod
    def __tensor_unflatten__(tensors, *_):
        return Held(tensors["held"])

    def data_ptr(self):
        return DeviceAddress(self.held.data_ptr())

    def resize_(self, *shape):
        """A wrapper's own shape is fixed, so the result is a new one."""
        return Held(self.held.resize_(*shape))

    def tolist(self):
        return self.cpu().tolist()

    def __repr__(self):
        return f"Held({self.held})"


def unwrap(values):
    return tree_map_only(Held, lambda each: each.held, values)


class FakeGpu(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.waits = []  # For each, the package's frames, outermost first.
        self.uploads = 0  # Copies from the host, which a CUDA graph could not repeat.
        self.launches = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        from_device, target = any(isinstance(each, Held) for each in tensors), kwargs.get("device")
        to_device = from_device if target is None else target.type == "cuda"
        if not (from_device or to_device):
            return op(*args, **kwargs)
        if op.has_kernel_for_dispatch_key(COMPOSITE):  # Inference mode hands these over whole.
            with self:
                return op._op_dk(COMPOSITE, *args, **kwargs)
        if op.overloadpacket not in MIXING and from_device:
            strays = [each for each in tensors if not isinstance(each, Held) and each.dim()]
            assert not strays, f"{op} got tensors on both the CPU and the GPU"
        if waits(op, args, kwargs, from_device, to_device):
            frames = [
                each for each in traceback.extract_stack() if Path(each.filename).is_relative_to(PACKAGE)
            ]
            self.waits.append(
                [f"{Path(each.filename).relative_to(PACKAGE)}:{each.lineno} {each.name}" for each in frames]
            )

        self.uploads += op.overloadpacket in (aten.copy_, aten._to_copy) and not isinstance(tensors[-1], Held)
        given = {id(unwrap(each)): each for each in tensors}
        args, kwargs = unwrap((args, kwargs | ({} if target is None else {"device": torch.device("cpu")})))
        if (
            op.overloadpacket in (aten._softmax, aten._log_softmax) and args[2]
        ):  # Only CUDA widens as it goes.
            args = args[0].float(), args[1], False
        if op.overloadpacket in (aten._softmax_backward_data, aten._log_softmax_backward_data):
            return Held(op(*args[:3], args[1].dtype).to(args[3]))
        result = op(*args, **kwargs)
        if not to_device:
            return result
        if op.is_view:  # A view is an inference tensor only if its base is.
            with torch.inference_mode(tensors[0].is_inference()):
                return tree_map_only(torch.Tensor, Held, result)
        changed = op._schema.is_mutable
        return tree_map_only(
            torch.Tensor,
            lambda each: given[id(each)] if changed and id(each) in given else Held(each),
            result,
        )


def waits(op, args, kwargs, from_device, to_device):
    packet = op.overloadpacket
    if packet is aten.copy_ and args[1].dim() + isinstance(args[1], Held):
        from_device, to_device = isinstance(args[1], Held), isinstance(args[0], Held)
    if packet in (aten._to_copy, aten.copy_):
        return from_device != to_device and not (to_device and (kwargs.get("non_blocking") or any(args[2:])))
    if packet in INDEXING:
        indices = [each for each in args[1] if each is not None]
        assert isinstance(args[0], Held), f"{op} got a GPU's indices for a tensor on the CPU"
        return any(each.dtype == torch.bool or not isinstance(each, Held) for each in indices)
    return packet in WAITING or (op is aten.repeat_interleave.Tensor and "output_size" not in kwargs)


class Twin:
    """Stands for a module of the GPU back end. It runs that, and gives the results of its twin on the CPU."""

    def __init__(self, module):
        self.module, self.twin = module, getattr(kernels.native, module.__name__.rpartition(".")[2])

    def __getattr__(self, name):
        def run(*args):
            found = getattr(self.module, name)(*args)
            if not hasattr(self.twin, name):
                return found
            results = getattr(self.twin, name)(*unwrap(args))
            layouts = [
                tree_map_only(torch.Tensor, lambda t: (t.shape, t.dtype), each) for each in (found, results)
            ]
            assert tree_leaves(layouts[0]) == tree_leaves(layouts[1]), name
            return tree_map_only(torch.Tensor, Held, results)

        return run


def stub_launches(patch, launches):
    from aelfast.kernels.gpu import extension

    def load(kernel, device, dtypes, numbers, constants, warps):
        def run(*arguments):
            pointers = arguments[9 : 9 + len(dtypes)]
            assert all(
                each is None or (isinstance(each, DeviceAddress) and each % 16 == 0) for each in pointers
            )
            assert len(arguments) - 9 == len(kernel.arg_names)
            launches[kernel.fn.__name__] += 1

        return SimpleNamespace(run=run, function=0, packed_metadata=None, metadata=SimpleNamespace(shared=0))

    def call(function, like, **arguments):
        strays = [name for name, each in arguments.items() if torch.is_tensor(each) and not each.is_cuda]
        assert strays in ([], ["sizes"]), f"{function} got {strays} on the CPU"
        launches[function] += 1

    driver = SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda device: 0)
    patch.setattr(triton.runtime.driver, "_active", driver)
    patch.setattr(launch, "load", load)
    patch.setattr(extension, "call", call)
    patch.setattr(kernels, "target_weigher", lambda hidden: None)  # These two have no twins.
    patch.setattr(kernels, "_triton_scales", lambda tensor, factor: False)
    gpu = kernels._gpu
    patch.setattr(kernels, "_gpu", lambda name: Twin(gpu(name)))


def stub_cudnn(patch, gpu):
    """torch's own GRU runs on the CPU. Under any autocast, cuDNN's is in float16."""
    gru = torch._VF.gru

    def on_cpu(*args):
        if not args[0].is_cuda:
            return gru(*args)
        dtype, before = torch.float16 if torch.is_autocast_enabled("cuda") else args[0].dtype, len(gpu.waits)
        gpu.launches[f"cuDNN in {dtype}"] += 1
        args = tree_map_only(Held, lambda each: each.cpu().to(dtype), args)
        del gpu.waits[before:]
        return tuple(each.to(DEVICE, non_blocking=True) for each in gru(*args))

    patch.setattr(torch._VF, "gru", on_cpu, raising=False)


def stub_searches(patch, gpu):
    """A step that a graph would hold neither waits nor uploads. The beam's kernel has no twin on the CPU."""

    def run_and_capture(step, device):
        def again():
            before = len(gpu.waits), gpu.uploads
            step()
            assert not kernels.HAS_CUDA or (len(gpu.waits), gpu.uploads) == before

        again()
        return again

    def gru_cell(inputs, state, *weights):  # Only CUDA has the fused op that torch would take.
        return reference.gru_cell(Cell(*weights), inputs, state)

    patch.setattr(replay, "run_and_capture", run_and_capture)
    patch.setattr(replay, "fetch", lambda tensor: tensor.cpu().clone().numpy)
    patch.setattr(beam, "WIDEST", 0)
    patch.setattr(torch._VF, "gru_cell", gru_cell, raising=False)


def pretend_device(patch, name, module):
    """What torch and the package know of the card. With `module`, the CUDA module is installed."""
    card = CARDS[name]
    major, minor = card.capability
    properties = SimpleNamespace(name=name, major=major, minor=minor)
    for function, result in {
        "_lazy_init": None,
        "is_bf16_supported": True,
        "get_device_properties": properties,
        "current_device": 0,
        "is_current_stream_capturing": False,
        "manual_seed": None,
        "set_device": None,
        "get_rng_state": torch.zeros(1),
        "set_rng_state": None,
    }.items():
        patch.setattr(torch.cuda, function, lambda *args, result=result, **options: result)
    patch.setattr(torch._subclasses.fake_tensor, "init_gpu_context", lambda device: None)
    patch.setattr(torch.backends.cudnn, "is_acceptable", lambda tensor: False)
    patch.setattr(kernels, "HAS_CUDA", module)
    patch.setattr(health, "FAULTS", {(part, 0): None for part in health.PARTS})
    pretend_card(patch, card)


@contextmanager
def fake_gpu(name="sm_90", module=True):
    torch._C._set_only_lift_cpu_tensors(True)  # torch.tensor(..., device="cuda") then goes through the mode.
    with (
        pytest.MonkeyPatch.context() as patch,
        torch.autograd.set_multithreading_enabled(False),
        FakeGpu() as gpu,
    ):
        pretend_device(patch, name, module)
        stub_launches(patch, gpu.launches)
        stub_cudnn(patch, gpu)
        stub_searches(patch, gpu)
        # The ops are to take their eager paths, as if no mode were watching.
        patch.setattr(_registry, "_PLAIN", (*_registry._PLAIN, Held))
        patch.setattr(torch._C, "_len_torch_dispatch_stack", lambda: 0)
        yield gpu
