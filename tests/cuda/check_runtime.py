"""What only a GPU can settle: graphs, host syncs, huge tensors, fp8 sums and torch's own contract.

In the interpreter the same code runs at tiny sizes, as a rehearsal.
"""

import contextlib
import functools
import itertools

import pytest
import torch

import qruntime as qr
from benchmarks.gpu.device import DEVICE, INTERPRETED, capture, no_host_sync
from qruntime.backend import Encoding, Format, Packed, Problem, group_ends
from qruntime.testing import Case, check
from qruntime_cuda import experts, tune
from qruntime_cuda.launch import launcher
from qruntime_cuda.method import FP8_PRECISION
from tests.cuda.machine import backend, gpu

PAIRS = [
    ("uint4-g64", None),
    ("uint4-g64", "int8-g64"),
    ("int8", "int8"),
    ("fp8", "fp8"),
    ("fp8-b128x128", "fp8-g128"),
    ("int4-g32", "fp8-tensor"),
]


def size(real, tiny):
    return tiny if INTERPRETED else real


def randn(*shape):
    return torch.randn(shape, device=DEVICE).bfloat16()


def assert_close(found, expected, relative):
    assert ((found.float() - expected).norm(dim=-1) <= relative * expected.norm(dim=-1)).all()


@contextlib.contextmanager
def if_memory_allows():
    try:
        yield
    except torch.OutOfMemoryError:
        pytest.skip("this GPU has too little free memory for 2**31 elements")


@pytest.fixture(autouse=True)
def _on_the_backend():
    with qr.use_backend(backend()), torch.no_grad():
        yield
    if not INTERPRETED:  # Other processes share the GPU.
        torch.cuda.empty_cache()


@pytest.mark.parametrize(("format", "input_format"), PAIRS)
def test_graphs_replay_with_new_inputs_and_routing(format, input_format):
    count, hidden, tokens = size((16, 1024, 8), (3, 64, 2))
    gate_up, down = (qr.quantize(randn(count, n, hidden) / 16, format) for n in (2 * hidden, hidden))
    w = qr.quantize(randn(hidden, hidden), format)
    x, weights = randn(tokens, hidden), torch.rand(tokens, 2, device=DEVICE)
    ids = torch.zeros(tokens, 2, dtype=torch.int64, device=DEVICE)
    sizes = torch.zeros(count, dtype=torch.int64, device=DEVICE)

    def call():
        return (
            qr.linear(x, w, input_format=input_format),
            qr.grouped_gemm(x, down, group_list=sizes, group_list_type=1, input_format=input_format),
            qr.moe(x, gate_up, down, ids, weights, input_format=input_format),
        )

    replay = capture(call)
    for _ in range(size(3, 1)):
        x.copy_(randn(tokens, hidden))
        ids.random_(-1, count)
        sizes.copy_(torch.randint(count, (tokens - 1,)).bincount(minlength=count))
        with no_host_sync():
            expected = call()
        assert all(map(torch.equal, replay(), expected))


@pytest.mark.parametrize("kind", [0, 1])
def test_a_bad_group_list_is_clamped(kind):
    """The core refuses such a list on the CPU, so this calls the bound kernel itself."""
    x, w = randn(40, 64), qr.quantize(randn(5, 16, 64), "int8")
    packed = Packed(Encoding.default(w.format), (5, 16, 64), (w.codes, w.scale))
    problem = Problem("grouped_gemm", x.device, packed.encoding, packed.shape, x.dtype, x.dtype, group_list_type=kind)
    run = experts.bind_grouped_gemm(problem, gpu())
    for values in ([9, -3, 4, 2**62, 2**62], [-(2**63), 7, 2, 0, 21]):
        bad = torch.tensor(values, device=DEVICE)
        expected = qr.grouped_gemm(x, w, group_list=group_ends(bad, kind, len(x)))
        assert torch.equal(run(x, packed, None, None, bad), expected)


@pytest.mark.parametrize(("count", "height"), [(1, 1), (7, 128), (7, 16), (260, 16)])
def test_row_tiles_cover_each_row_once(count, height):
    """With more experts, and more tiles for one of them, than the kernel takes at a step."""
    sizes = torch.randint(40, (count,)) * (torch.rand(count) < 0.3)
    sizes[count // 2] = 300
    rows, tile_groups = int(sizes.sum()) + 5, launcher("tile_groups", gpu(), True, 256)
    tiles = torch.full((min(rows, rows // height + count + 1), 3), -7, dtype=torch.int32, device=DEVICE)
    tile_groups((count + 1, 1), (tiles, sizes.to(DEVICE)), (rows, count, height))
    assert tiles.min() >= -1
    found = [(row, e) for e, start, end in tiles.tolist() for row in range(start, min(start + height, end))]
    assert found == list(enumerate([*torch.arange(count).repeat_interleave(sizes).tolist(), *[-1] * 5]))


@pytest.mark.parametrize(("format", "input_format"), [("int8", "int8"), ("uint4-g64", None)])
@if_memory_allows()
def test_the_last_expert_of_a_huge_stack(format, input_format):
    """On the GPU it has more than 2**31 elements."""
    count, side = size((136, 4096), (3, 64))
    last, x = qr.quantize(randn(side, side), format), randn(5, side)
    parts = {name: getattr(last, name) for name in ("codes", "scale", "offset") if getattr(last, name) is not None}
    stacked = {name: part.new_zeros(count, *part.shape) for name, part in parts.items()}
    for name, part in parts.items():
        stacked[name][-1] = part
    w = qr.QTensor.from_codes(format=format, **stacked)
    ends = torch.tensor([0] * (count - 1) + [5], device=DEVICE)
    found = qr.grouped_gemm(x, w, group_list=ends, input_format=input_format)
    assert_close(found, x.float() @ last.dequantize(torch.float32).T, 0.03)
    assert torch.equal(w.dequantize(torch.bfloat16)[-1], last.dequantize())


@if_memory_allows()
def test_the_last_rows_of_a_huge_input():
    """On the GPU x and the result have more than 2**31 elements."""
    rows, side = size((2**21 + 64, 1024), (40, 64))
    x, w = torch.zeros(rows, side, dtype=torch.bfloat16, device=DEVICE), qr.quantize(randn(side, side), "int8")
    x[-3:] = randn(3, side)
    for input_format in ("int8", "int8-tensor", None):
        found = qr.linear(x, w, input_format=input_format)[-3:]
        assert_close(found, x[-3:].float() @ w.dequantize(torch.float32).T, 0.03)


@pytest.mark.parametrize("columns", [64, 65], ids=["scaled_mm", "triton"])
def test_fp8_error_does_not_grow_with_k(columns):
    """With all terms positive, a 14-bit sum of all of K would be off by percents."""
    inner = size(16384, 256)
    x, w = (qr.quantize(torch.rand(n, inner, device=DEVICE), "fp8") for n in (size(512, 3), columns))
    if qr.explain(x, w).rounds_input:
        pytest.skip("this GPU does not multiply these in fp8")
    expected = x.dequantize().double() @ w.dequantize().double().T
    # The hardware adds 32 terms at a time, so a step of 128 truncates four sums and the terms of each.
    assert ((qr.linear(x, w) - expected).abs() <= 32 * FP8_PRECISION.sums * expected).all()


@pytest.mark.parametrize(
    ("formats", "rows", "inner"),
    list(
        itertools.product(
            [("fp8-tensor", "fp8-tensor"), ("fp8", "fp8"), ("fp8-b128x128", "fp8-g128")],
            size((1, 3, 4, 130, 1024), (3,)),
            size((512, 640, 4096), (640,)),
        )
    ),
)
def test_whichever_kernel_takes_fp8_gets_it_right(formats, rows, inner):
    outcome = check(Case("linear", formats[0], rows, size(384, 128), inner, torch.bfloat16, formats[1]), backend())
    assert outcome.status == "passed", outcome.detail


@pytest.mark.parametrize(("format", "input_format"), PAIRS)
@pytest.mark.parametrize("rows", size((1, 40, 200, 1000), (2,)))
def test_layers_of_real_size(format, input_format, rows):
    """Long pipelines and many programs, where a race would show."""
    columns, inner = size((4096, 4096), (16, 128))
    x, w = randn(2, rows // 2 + 1, inner), qr.quantize(randn(columns, inner), format)
    rounded = x if input_format is None else qr.quantize(x, input_format).dequantize(torch.float32)
    results = [qr.linear(x, w, input_format=input_format) for _ in range(size(5, 2))]
    assert_close(results[0], rounded.float() @ w.dequantize(torch.float32).T, 0.01)
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.parametrize("format", ["int8", "fp8", "fp8-g128", "e5m2-tensor"])
def test_quantizing_matches_the_cpu_bit_for_bit(format):
    x = torch.randn(size((1024, 4096), (4, 256)))
    with qr.use_backend("reference"):
        expected = qr.quantize(x, format)
    found = qr.quantize(x.to(DEVICE), format)
    assert torch.equal(found.scale.cpu(), expected.scale)
    assert torch.equal(found.codes.cpu().view(torch.uint8), expected.codes.view(torch.uint8))


def test_operands_that_start_at_odd_addresses():
    dtype = Format.parse("fp8").code_dtype
    x, w, scale = (
        randn(1 + 4 * 64)[1:].view(4, 64),
        randn(1 + 32 * 64).to(dtype)[1:].view(32, 64),
        randn(33).float()[1:],
    )
    expected = qr.linear(x.clone(), w.clone(), scale.clone(), input_format="fp8")
    assert_close(qr.linear(x, w, scale, input_format="fp8"), expected.float(), 0.01)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_gpu_that_is_not_the_current_one():
    x, w = randn(3, 256), qr.quantize(randn(64, 256), "int4-g128")
    assert torch.equal(qr.linear(x.to("cuda:1"), w.to("cuda:1")).cpu(), qr.linear(x, w).cpu())


@pytest.mark.skipif(INTERPRETED, reason="the interpreter compiles nothing")
def test_a_new_batch_size_compiles_nothing(monkeypatch):
    import triton

    monkeypatch.delenv("QRUNTIME_CUDA_PRECOMPILE", raising=False)
    w, compiled = qr.quantize(randn(1040, 2048), "uint5-g64"), []
    qr.linear(randn(1, 2048), w, input_format="int8")
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **what: compiled.append(what["repr"]))
    for rows in (2, 16, 17, 64, 65, 256, 257, 5000):
        qr.linear(randn(rows, 2048), w, input_format="int8")
    assert not compiled


@pytest.mark.parametrize("words", ["uint4-g64 16x64", "fp8 2x32x32 --input-format fp8 --moe"])
def test_tuning_keeps_the_faster_tile(words):
    for matmul in tune.matmuls_of(tune.parse_arguments(words.split()), randn(1).device, gpu()):
        shipped, calls = matmul.tiles, itertools.count()

        def timer(matmul, calls, call):
            """Runs the first call for real, and then pretends that five stages are best."""
            if next(calls) == 0:
                call()
            return 1.0 if matmul.tiles[matmul.bucket(len(call.args[0]))].stages == 5 else 2.0

        tiles = tune.fastest_tiles(matmul, functools.partial(timer, matmul, calls))
        assert [(tile.n, tile.stages) for tile in tiles] == [(tile.n, 5) for tile in shipped]
