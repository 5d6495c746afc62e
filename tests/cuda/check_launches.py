"""Launch through Triton's real loader and launcher, against a stand-in driver that records what it is given."""

import concurrent.futures
import json
from unittest import mock

import pytest
import torch
import triton
from triton.runtime.jit import JITFunction

import qruntime as qr
from benchmarks.gpu.stand_in_driver import stand_in
from qruntime_cuda.gpu import Gpu
from qruntime_cuda.kernels import make_backend
from qruntime_cuda.launch import launcher
from tests.cuda.decoders import IS_OLDEST_TRITON, LAYERS, QWEN3, QWEN3_MOE, decoder
from tests.cuda.machine import made_up_gpu
from tests.cuda.stand_in_graphs import traced_steps


@pytest.fixture(autouse=True)
def driver(monkeypatch):
    """With a backend of its own, so that no other test's kernels are bound."""
    monkeypatch.setenv("QRUNTIME_CUDA_PRECOMPILE", "0")
    driver = stand_in()
    with qr.use_backend(make_backend(lambda device: made_up_gpu(90), "cpu")), torch.no_grad():
        yield driver


def randn(*shape):
    return torch.randn(shape).bfloat16()


def weight(format, *shape):
    with qr.use_backend("reference"):
        q = qr.quantize(randn(*shape), format)
    return qr.QTensor.from_codes(q.codes, q.scale, format, offset=q.offset)


def linear(format, input_format=None):
    x, w, bias = randn(1, 3, 1024), weight(format, 48, 1024), randn(48)
    return lambda: qr.linear(x, w, bias=bias, input_format=input_format)


def grouped_gemm():
    x, w, ends = randn(5, 64), weight("fp8", 2, 16, 64), torch.tensor([2, 5])
    return lambda: qr.grouped_gemm(x, w, group_list=ends)


def moe():
    x, gate_up, down = randn(1, 1024), weight("uint4-g64", 8, 128, 1024), weight("uint4-g64", 8, 1024, 64)
    routing = (torch.tensor([[5, 1]]), torch.ones(1, 2))
    return lambda **biases: qr.moe(x, gate_up, down, *routing, **biases)


ALLOCATORS = ((torch, "empty"), (torch, "empty_like"), (torch.Tensor, "new_empty"))
CALLS = {
    "w4a16": (lambda: linear("uint4-g64"), "matmul add_slices"),
    "w4a8": (lambda: linear("uint4-g64", "int8-tensor"), "absmax quantize matmul add_slices"),
    "grouped_gemm": (grouped_gemm, "tile_groups matmul"),
    "moe": (moe, "route matmul add_slices matmul add_slices"),
    "dequantize": (lambda: weight("nf4", 16, 64).dequantize, "dequantize"),
}


@pytest.mark.parametrize(("make", "kernels"), CALLS.values(), ids=CALLS)
def test_a_second_call_skips_the_jit_and_gives_the_driver_the_same(driver, monkeypatch, make, kernels):
    call, allocated = make(), []

    def keep(allocate):
        return lambda *sizes, **options: allocated.append(allocate(*sizes, **options)) or allocated[-1]

    with monkeypatch.context() as patch, driver.recording() as through_the_jit:
        for owner, name in ALLOCATORS:
            patch.setattr(owner, name, keep(getattr(owner, name)))
        call()
    with monkeypatch.context() as patch, driver.recording() as direct:
        for owner, name in ALLOCATORS:  # The same memory again, so that every address can be compared.
            patch.setattr(owner, name, lambda *sizes, **options: allocated.pop(0))
        patch.setattr(JITFunction, "run", None)
        result = call()
    assert [launch.kernel.name for launch in direct] == kernels.split()
    assert direct == through_the_jit
    assert direct[-1].parameters[0] == result.data_ptr()
    assert [launch.attribute_count for launch in direct] == [name == "add_slices" for name in kernels.split()]


def test_launches_follow_the_current_stream(driver, monkeypatch):
    call = linear("uint4-g64")
    call()
    monkeypatch.setattr(driver, "stream", 77)
    with driver.recording() as launches:
        call()
    assert [launch.stream for launch in launches] == [77, 77]


@pytest.mark.parametrize(("skipped", "rows"), [(1, 1), (0, 2**31)], ids=["odd address", "64-bit count"])
def test_an_unusual_call_gets_its_own_variant(driver, skipped, rows):
    absmax, maxima, x = launcher("absmax", made_up_gpu(90), 16, 128), torch.empty(8).int(), torch.empty(8)
    with driver.recording() as launches:
        for values, count in ((x, 1), (x[skipped:], rows), (x, 16)):
            absmax((1, 1), (maxima, values), (count,))
    assert launches[0].kernel is launches[2].kernel is not launches[1].kernel
    assert [launch.parameters[2] for launch in launches] == [1, rows, 16]


def test_either_stack_of_a_moe_may_have_the_bias(driver):
    """Both calls are one problem to the core."""
    call, biases = moe(), {"gate_up_bias": randn(8, 128), "down_bias": randn(8, 1024)}
    for position, (name, bias) in enumerate(biases.items()):
        with driver.recording() as launches:
            call(**{name: bias})
        matmuls = [launch for launch in launches if launch.kernel.name == "matmul"]
        assert [bias.data_ptr() in launch.parameters for launch in matmuls] == [position == 0, position == 1]


def test_on_amd_storage_past_2_gib_goes_through_the_jit(monkeypatch):
    absmax, maxima = launcher("absmax", Gpu("", "gfx942", 1, ()), 16, 128), torch.empty(8).int()
    absmax((1, 1), (maxima, torch.empty(8)), (1,))
    monkeypatch.setattr(JITFunction, "run", run := mock.Mock(return_value=None))
    absmax((1, 1), (maxima, torch.empty(8)), (1,))
    absmax((1, 1), (maxima, torch.empty(2**29)[:8]), (1,))
    assert run.call_count == 1


@pytest.mark.parametrize("name", ["jit_cache_hook", "jit_post_compile_hook"])
def test_compile_hooks_are_called(driver, monkeypatch, name):
    """vLLM installs one."""
    seen = []
    monkeypatch.setattr(triton.knobs.runtime, name, lambda **what: seen.append(what["compile"]["specialization_data"]))
    with driver.recording() as launches:
        linear("nf4-g128" if name == "jit_cache_hook" else "nf4-g32", "e5m2" if name == "jit_cache_hook" else "fp8")()
    assert [json.loads(text)["name"].rpartition(".")[2] for text in seen[:2]] == ["quantize", "matmul"]
    assert len(launches) == 3


def test_a_profiler_sees_every_launch():
    call, seen = linear("uint4-g64"), []
    call()
    triton.knobs.runtime.launch_enter_hook.add(seen.append)
    try:
        call()
    finally:
        triton.knobs.runtime.launch_enter_hook.remove(seen.append)
    assert [metadata.get()["name"] for metadata in seen] == ["matmul", "add_slices"]


def test_after_the_first_call_no_batch_size_needs_the_jit(driver, monkeypatch):
    monkeypatch.delenv("QRUNTIME_CUDA_PRECOMPILE")
    w, stack = weight("int8", 32, 1024), weight("int8", 6, 32, 1024)

    def call(rows):
        qr.linear(randn(rows, 1024), w, input_format="int8")
        qr.grouped_gemm(randn(rows, 1024), stack, group_list=torch.full((6,), rows), input_format="int8")

    call(3)
    monkeypatch.setattr(JITFunction, "run", None)
    with driver.recording() as launches:
        for rows in (1, 16, 17, 33, 34, 65, 67, 68, 256, 257, 600, 1100):
            call(rows)
    assert len({launch.kernel for launch in launches if launch.kernel.name == "matmul"}) == 9


def test_a_second_thread_waits_until_a_kernel_is_loaded(driver, monkeypatch):
    """Triton sets a kernel's launcher first, and its function only once the binary is loaded."""
    absmax, tensors = launcher("absmax", made_up_gpu(90), 16, 64), (torch.empty(8).int(), torch.empty(16))
    utilities, others = triton.runtime.driver.active.utils, []
    load = utilities.load_binary

    def load_slowly(*arguments):
        others.append(pool.submit(absmax, (1, 1), tensors, (1,)))
        concurrent.futures.wait(others, timeout=0.2)
        return load(*arguments)

    monkeypatch.setattr(utilities, "load_binary", load_slowly)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        absmax((1, 1), tensors, (1,))
        assert [other.result() for other in others] == [None]


MOST_LAUNCHES = {"qwen3": 12, "qwen3_moe": 16, "qwen3_5_text": 12, "gemma3_text": 12, "llama": 12}


@pytest.mark.parametrize(
    "layer",
    [
        pytest.param(layer, marks=[pytest.mark.full] * (layer not in (QWEN3, QWEN3_MOE) or not IS_OLDEST_TRITON))
        for layer in LAYERS
        if layer.family in MOST_LAUNCHES
    ],
    ids=str,
)
def test_a_decode_step_takes_few_launches_and_the_same_at_every_position(driver, layer):
    """A layer's launches, torch's own among them, are those that a second layer adds."""
    counts = []
    for layers in (1, 2):
        with decoder(layer, 90, layers) as step, driver.recording() as launches, traced_steps(launches) as traces:
            for past in (0, 5, 700):
                step(rows=1, past=past)
        assert traces[1] == traces[2]
        counts.append(len(traces[1]))
    print(f"{layer}: {counts[1] - counts[0]} launches a layer, and {2 * counts[0] - counts[1]} more")
    assert len(layer.kernels) < counts[1] - counts[0] <= MOST_LAUNCHES[layer.family], [each[0] for each in traces[1]]
