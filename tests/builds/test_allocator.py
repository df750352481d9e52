"""The kernels' caching allocator, and what it leaves alone."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import aelfast
from aelfast import kernels
from aelfast.process import GLIBC
from tests.accuracy import with_gradients

pytestmark = pytest.mark.skipif(not kernels.HAS_NATIVE, reason="needs the native back end")
needs_glibc = pytest.mark.skipif(not GLIBC, reason="needs glibc")

MIB = 1 << 20
# glibc marks a block that it mapped on its own with bit 1 of the size before it.
IS_MAPPED = """
import ctypes
malloc = ctypes.CDLL(None).malloc
malloc.restype = ctypes.c_void_p
def is_mapped(size):
    return bool(ctypes.c_size_t.from_address(malloc(size) - 8).value & 2)
"""


def run(program):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MALLOC_")}
    subprocess.run([sys.executable, "-c", program], check=True, timeout=300, env=environment)


def workspace(size):
    return kernels.native.binding.workspace(torch.empty(size, dtype=torch.uint8))


@needs_glibc
def test_the_ops_leave_mallocs_thresholds_alone():
    run(f"""{IS_MAPPED}
import torch, aelfast
assert is_mapped(12 << 20)
hidden, weight = torch.randn(256, 4, requires_grad=True), torch.randn(20_000, 4)
aelfast.linear_cross_entropy(hidden, weight, torch.arange(256)).backward()
assert aelfast.kernels.native.empty_cache() > 16 << 20
assert is_mapped(12 << 20)
""")


def test_a_block_is_reused_only_when_nothing_refers_to_it():
    kernels.native.empty_cache()
    first = workspace(MIB)
    address, view = first.data_ptr(), first[5:]
    del first
    other = workspace(MIB)
    assert other.data_ptr() != address
    view.fill_(7)
    del view
    assert (workspace(MIB)[5:] == 7).all()


@pytest.mark.parametrize(("size", "count"), [(MIB // 4, 300), (6 * MIB, 20), (100 * MIB, 1)])
def test_the_cache_is_bounded(size, count):
    kernels.native.empty_cache()
    blocks = [kernels.native.binding.module.Memory(size) for _ in range(count)]
    del blocks
    cached = kernels.native.empty_cache()
    assert cached <= 64 * MIB and bool(cached) == (size < 64 * MIB)
    assert kernels.native.empty_cache() == 0


def test_a_request_that_cannot_be_met_is_a_memory_error():
    with pytest.raises(MemoryError):
        kernels.native.binding.module.Memory(1 << 60)


def test_threads_get_the_results_of_one():
    gru, inputs = aelfast.nn.GRU(8, 64), [torch.randn(20, 60 + extra, 8) for extra in range(4)]

    def work(sequences):
        return with_gradients(gru, [sequences])

    alone = list(map(work, inputs))
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(work, inputs * 5)), alone * 5)
    for result in alone[0]:  # What the caller gets is ordinary memory.
        assert result.untyped_storage().resizable()


def test_a_child_forked_during_other_threads_calls_can_allocate():
    run("""
import os, signal, threading, torch, aelfast
torch.set_num_threads(1)
hidden, weight = torch.randn(64, 64), torch.randn(200, 64)
expected = aelfast.linear_topk(hidden, weight, 3)[1]
def churn():
    while not done.is_set():
        aelfast.linear_topk(hidden, weight, 3), aelfast.kernels.native.empty_cache()
done, threads = threading.Event(), [threading.Thread(target=churn) for _ in range(2)]
for thread in threads:
    thread.start()
try:
    for _ in range(10):
        if not os.fork():
            signal.alarm(60)
            os._exit(not aelfast.linear_topk(hidden, weight, 3)[1].equal(expected))
        assert os.wait()[1] == 0
finally:
    done.set()
""")


@needs_glibc
def test_the_command_lines_tuning_takes_effect_without_torch():
    run(f"""{IS_MAPPED}
import os, sys
from aelfast.process import tune_allocator
assert is_mapped(12 << 20)
tune_allocator()
assert not is_mapped(12 << 20) and "THP_MEM_ALLOC_ENABLE" in os.environ and "torch" not in sys.modules
""")
