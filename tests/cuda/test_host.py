"""The CUDA backend's host side: discovery, layout, choices and launches. Needs neither Triton nor a GPU."""

import dataclasses
import math
import pickle
import subprocess
import sys
import sysconfig
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import qruntime as qr
import qruntime_cuda
from qruntime.backend import Encoding, Format, Packed, Problem, pack_bits
from qruntime_cuda import gpu, launch, layout, tiles, tune
from qruntime_cuda.experts import moe_matmuls
from qruntime_cuda.matmul import Matmul
from qruntime_cuda.method import why_not_in_bytes
from qruntime_cuda.scaled_mm import broken_rule, why_not_scaled_mm
from qruntime_cuda.specs import Tile
from tests.cuda.machine import backend_for, made_up_gpu
from tests.cuda.unwritten import assert_all_is_written

CPU, BF16, FP32 = torch.device("cpu"), torch.bfloat16, torch.float32
PLANES = layout.Planes(lambda device: made_up_gpu(90))


def linear_problem(format, input_format=None, shape=(256, 512), scale_dtype=None, **options):
    encoding, inputs = Encoding.default(Format.parse(format), scale_dtype), input_format and Format.parse(input_format)
    return dataclasses.replace(Problem("linear", CPU, encoding, shape, BF16, BF16, inputs), **options)


def test_discovery_loads_no_triton_and_starts_no_cuda():
    program = """
import sys, torch, qruntime_cuda
torch.version.cuda, torch.cuda.device_count, qruntime_cuda.find_spec = "13.0", lambda: 1, lambda name: True
qruntime_cuda._what_triton_lacks = lambda: None
backend = qruntime_cuda.qruntime_backend()
assert backend.kernels and backend.device_type == "cuda" and "not yet run on a GPU" in backend.note
assert "triton" not in sys.modules and not torch.cuda.is_initialized()
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(("cuda", "gpus", "reason"), [(None, 1, "no CUDA"), ("13.0", 0, "GPU"), ("13.0", 1, "triton")])
def test_it_says_what_is_missing(monkeypatch, cuda, gpus, reason):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(qruntime_cuda, "find_spec", lambda name: None)
    assert reason in qruntime_cuda.qruntime_backend().reason


@pytest.fixture
def with_triton(monkeypatch, tmp_path):
    """A GPU and Triton, and an empty folder as both the PATH and the place of Python's headers."""
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(qruntime_cuda, "find_spec", lambda name: True)
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    return tmp_path


@pytest.mark.skipif(sys.platform == "win32", reason="Triton brings its own compiler there")
def test_triton_needs_a_c_compiler_and_headers(with_triton, monkeypatch):
    assert "install gcc or clang" in qruntime_cuda.qruntime_backend().reason
    (with_triton / "clang").touch(0o755)
    assert "Python.h" in qruntime_cuda.qruntime_backend().reason
    (with_triton / "Python.h").touch()
    assert qruntime_cuda.qruntime_backend().kernels
    monkeypatch.setenv("CC", "no-such-cc")
    assert "no-such-cc" in qruntime_cuda.qruntime_backend().reason


def test_rocm_is_found(with_triton, monkeypatch):
    monkeypatch.setenv("CC", sys.executable)
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(torch.version, "hip", "7.1")
    found = SimpleNamespace(name="MI300X", gcnArchName="gfx942:sramecc+:xnack-", multi_processor_count=304)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: found)
    assert "ROCm 7.1" in qruntime_cuda.qruntime_backend().note
    assert gpu.installed_gpu.__wrapped__(torch.device("cuda", 0)) == gpu.Gpu("MI300X", "gfx942", 304, ())


@pytest.mark.parametrize(("arch", "reason"), [(75, "sm_75.*need sm_80"), ("gfx1030", "gfx1030.*need gfx942")])
def test_an_old_gpu_is_declined_by_name(arch, reason):
    with qr.use_backend(backend_for(arch)), pytest.raises(qr.BackendError, match=reason):
        qr.linear(torch.randn(1, 64), qr.quantize(torch.randn(8, 64), "int4"))


@pytest.mark.parametrize("bits", range(1, 8))
@pytest.mark.parametrize("shape", [(5, 203), (3, 4, 128), (1, 1)])
def test_planes_give_back_every_bit(monkeypatch, bits, shape):
    monkeypatch.setattr(layout, "_CHUNK_CODES", 500)
    encoding = Encoding.default(Format.parse(f"uint{bits}-g32"))
    grids = torch.randn(2, *encoding.format.scale_shape(shape)).bfloat16()
    parts = (pack_bits(torch.randint(1 << bits, shape, dtype=torch.uint8), bits), *grids)
    packed = Packed(encoding.in_layout(PLANES.name), shape, tuple(PLANES.pack(Packed(encoding, shape, parts))))
    assert [(part.shape, part.dtype) for part in packed.parts] == list(PLANES.part_specs(encoding, shape))
    assert all(map(torch.equal, PLANES.unpack(packed), parts))
    index = torch.tensor([shape[0] - 1, 0, 0])
    assert all(map(torch.equal, PLANES.unpack_selected(packed, index), (part[index] for part in parts)))


def test_planes_are_as_release_0_1_0_arranged_them():
    """Exported programs carry them. Word t has the codes 8j + 2t + h at bit 16h + 4j."""
    encoding, codes = Encoding.default(Format.parse("int4")), (torch.arange(32) * 7 // 3 % 16).byte().view(1, 32)
    words, _ = PLANES.pack(Packed(encoding, (1, 32), (pack_bits(codes, 4), torch.ones(1, 1))))
    expected = [
        sum(int(codes[0, 8 * j + 2 * t + h]) << 16 * h + 4 * j for j in range(4) for h in (0, 1)) for t in range(4)
    ]
    assert (PLANES.name, words.view(torch.uint32).flatten().tolist()) == ("cuda-planes", expected)


@pytest.mark.parametrize(
    ("problem", "arch", "rule"),
    [
        (linear_problem("uint4-g64", "int8-g64"), 80, None),
        (linear_problem("int4", "int8-tensor"), "gfx1100", None),
        (linear_problem("int4-g128", "fp8"), 89, None),
        (linear_problem("fp8", "fp8"), "gfx942", None),
        (linear_problem("float8_e4m3fnuz", "float8_e5m2fnuz"), "gfx942", None),
        (linear_problem("int4-g128", "fp8"), 80, "sm_80"),
        (linear_problem("int4-g128", "e5m2"), 90, "do not all fit"),
        (linear_problem("int4-g32", "int8"), 90, "multiples of 64"),
        (linear_problem("int4-g64", "int8-g32"), 90, "multiples of 64"),
        (linear_problem("int4", "int8", (8, 96)), 90, "K in multiples"),
        (linear_problem("int8-g64", "int8"), 90, "multiples of 128"),
        (linear_problem("nf4", "int8"), 90, "4-bit integers"),
        (linear_problem("fp8", "fp8"), "gfx1100", "gfx1100"),
        (linear_problem("e5m2", "fp8"), "gfx942", "e5m2"),
        (linear_problem("e5m2", "fp8"), "gfx1201", "Triton cannot"),
        (linear_problem("fp8", "fp8", x_dtype=torch.float8_e4m3fn), "gfx942", "rounds them itself"),
    ],
)
def test_what_takes_the_8_bit_tensor_cores(problem, arch, rule):
    found = why_not_in_bytes(problem, made_up_gpu(arch))
    assert found is None if rule is None else rule in found


@pytest.mark.parametrize("format", ["uint1-g128", "int3-g64", "uint4-g64", "int7", "nvfp4"])
def test_planes_take_only_their_bits(format):
    encoding, shape = Encoding.default(Format.parse(format)), (23, 256)
    layouts = (PLANES.part_specs(encoding, shape), encoding.canonical_parts(shape).values())
    planes, canonical = (sum(math.prod(size) * dtype.itemsize for size, dtype in specs) for specs in layouts)
    assert planes == canonical


@pytest.mark.parametrize(
    ("problem", "arch", "rule"),
    [
        (linear_problem("fp8", "fp8", bias_dtype=BF16), 89, None),
        (linear_problem("fp8-tensor", "e5m2-tensor", out_dtype=FP32), 120, None),
        (linear_problem("fp8-tensor", "fp8"), 90, None),
        (linear_problem("fp8-b128x128", "fp8-g128"), 90, None),
        (linear_problem("fp8", "fp8"), 80, "sm_80"),
        (linear_problem("float8_e4m3fnuz", "fp8"), 90, "fnuz"),
        (linear_problem("e5m2-tensor", "e5m2-tensor"), 90, "e5m2 by e5m2"),
        (linear_problem("e5m2", "fp8"), 90, "e5m2"),
        (linear_problem("fp8", "fp8", (24, 512)), 90, "multiples of 16"),
        (linear_problem("fp8", "fp8", (32, 24)), 90, "multiples of 16"),
        (linear_problem("fp8", "fp8", scale_dtype=BF16), 90, "fp32"),
        (linear_problem("fp8", "fp8", bias_dtype=FP32), 90, "bias"),
        (linear_problem("fp8", "fp8", bias_dtype=FP32, out_dtype=FP32), 90, "bias"),
        (linear_problem("fp8", "fp8", bias_dtype=torch.float16), 90, "bias"),
        (linear_problem("fp8-g128", "fp8-g128"), 90, "scales must be"),
        (linear_problem("fp8-b128x128", "fp8"), 90, "scales must be"),
        (linear_problem("fp8-b128x128", "fp8-g128"), 89, "sm_90"),
        (linear_problem("fp8-b128x128", "fp8-g128", (256, 640)), 90, "512"),
    ],
)
def test_the_rules_of_scaled_mm(problem, arch, rule):
    found = broken_rule(problem, made_up_gpu(arch))
    assert found is None if rule is None else rule in found


def test_block_scales_need_a_new_cublas():
    old = dataclasses.replace(made_up_gpu(90), cuda_version=(12, 8))
    assert "12.9" in broken_rule(linear_problem("fp8-b128x128", "fp8-g128"), old)


def test_a_scaled_mm_that_fails_is_tried_once(monkeypatch):
    failing = mock.Mock(side_effect=RuntimeError("no kernel image"))
    monkeypatch.setattr(torch, "_scaled_mm", failing)
    for shape in ((16, 16), (32, 64)):
        problem = linear_problem("fp8", "fp8", shape, device=torch.device("cpu", 0))
        assert "no kernel image" in why_not_scaled_mm(problem, made_up_gpu(120))
    assert failing.call_count == 1


def test_launches_happen_on_the_device_of_the_tensors(monkeypatch):
    guard = mock.MagicMock()
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "device", guard)
    entered = guard.return_value.__enter__
    for index in (0, 1):
        problem = linear_problem("int8", device=torch.device("cuda", index))
        assert launch.on_device(problem, lambda: entered.call_count)() == index
    guard.assert_called_once_with(1)


@pytest.mark.parametrize(("input_format", "count"), [(None, 4), ("fp8", 6)])
@pytest.mark.parametrize("experts", [2, 512])
def test_moe_reads_no_values_and_its_launches_do_not_grow_with_the_experts(monkeypatch, experts, input_format, count):
    """Meta tensors have no values, so a wrapper that waited for one would raise."""
    kernel = mock.Mock(**{"run.return_value": None})
    monkeypatch.setattr(launch, "_triton_kernel", lambda name: kernel)
    monkeypatch.setenv("QRUNTIME_CUDA_PRECOMPILE", "0")
    problem = linear_problem("fp8", input_format, (experts, 64, 32), op="moe", activation="silu")
    problem = dataclasses.replace(problem, down_encoding=problem.encoding, down_shape=(experts, 32, 32))
    run = next(kernel for kernel in backend_for(90).kernels if kernel.op == "moe").bind(problem)
    with torch.device("meta"):
        w = Packed(problem.encoding, problem.shape, (torch.empty(1), torch.empty(1)))
        assert run(torch.empty(7, 32), w, w, torch.empty(7, 2), torch.empty(7, 2), None, None).shape == (7, 32)
    assert kernel.run.call_count == count


@pytest.mark.parametrize("inner", [1, 511, 1024, 4100, 28672])
def test_splits_cover_k_and_none_is_empty(inner):
    matmul = Matmul(linear_problem("int4-g32", shape=(128, inner)), made_up_gpu(90))
    for plan in (matmul.plan((rows, inner), 1, True) for rows in (1, 64, 256, 4096)):
        span, splits = plan.counts[2] * plan.tile.k, plan.grid[1]
        assert (splits - 1) * span < inner <= splits * span


def test_one_token_of_a_moe_keeps_every_multiprocessor_busy():
    problem = linear_problem("uint4-g64", None, (128, 1536, 2048), op="moe", activation="silu")
    problem = dataclasses.replace(problem, down_encoding=problem.encoding, down_shape=(128, 2048, 768))
    for matmul in moe_matmuls(problem, made_up_gpu(90)):
        one, many = (matmul.plan((8 * tokens, matmul.K), 1, True) for tokens in (1, 64))
        assert one.counts[1] == 8 and math.prod(one.grid) >= 2 * matmul.gpu.multiprocessors
        assert many.grid[1] == 1


def test_tuned_tiles_apply_to_their_matmul_alone(monkeypatch, tmp_path):
    monkeypatch.setenv("QRUNTIME_CUDA_TILES", str(tmp_path / "new" / "tiles.json"))
    tuned = (Tile(32, 64, 64, 4, 2),) * 4
    for words in ("int4 64x64", "int8 4x64x64 --moe"):
        for matmul in tune.matmuls_of(tune.parse_arguments(words.split()), CPU, made_up_gpu(90)):
            tiles.save_tuned_tiles(matmul.key, tuned)
    assert len(tiles.read_tuned_tiles()) == 3
    assert Matmul(linear_problem("int4", shape=(64, 64)), made_up_gpu(90)).tiles[0] == tuned[0]
    assert Matmul(linear_problem("int4", shape=(64, 128)), made_up_gpu(90)).tiles[0] != tuned[0]
    assert Matmul(linear_problem("int4", shape=(64, 64)), made_up_gpu(80)).tiles[0] != tuned[0]


TUNED = '{"Größe": [' + ", ".join(['{"m": 32, "n": 64, "k": 64, "warps": 4, "stages": 2}'] * 4) + "]}\r\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_tuned_tiles_are_utf_8(monkeypatch, tmp_path, encoding):
    (tmp_path / "tiles.json").write_bytes(TUNED.encode(encoding))
    monkeypatch.setenv("QRUNTIME_CUDA_TILES", str(tmp_path / "tiles.json"))
    assert tiles.tiles_for("Größe", made_up_gpu(90), "packed") == (Tile(32, 64, 64, 4, 2),) * 4


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (TUNED.encode("utf-16"), "'utf-8' codec"),
        (TUNED.encode("latin-1"), "'utf-8' codec"),
        (b"{", "Expecting"),
        (b"[]", "an object"),
        (b'{"a": [{"m": 16}]}', "missing"),
        (b'{"a": []}', "expected 4 tiles"),
    ],
)
def test_a_damaged_file_of_tiles_is_named_and_never_replaced(monkeypatch, tmp_path, content, cause):
    path = tmp_path / "tiles.json"
    path.write_bytes(content)
    monkeypatch.setenv("QRUNTIME_CUDA_TILES", str(path))
    with pytest.warns(UserWarning, match=f"tiles.json: .*{cause}"):
        shipped = tiles.tiles_for("Größe", made_up_gpu(90), "packed")
    assert shipped == tiles.shipped_tiles(made_up_gpu(90), "packed")
    with pytest.raises(ValueError, match=f"tiles.json: .*{cause}"):
        tiles.save_tuned_tiles("key", shipped)
    assert path.read_bytes() == content


@pytest.mark.parametrize("format", ["uint1", "int3-g8", "uint4-g32", "int7-g16", "nf4", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("shape", [(5, 21), (3, 7, 130)])
def test_padding_does_not_depend_on_what_the_memory_held(format, shape):
    def in_planes():
        with qr.use_backend("reference"):
            q = qr.quantize(torch.randn(shape), format)
        q = pickle.loads(pickle.dumps(q))  # It is packed on arrival.
        assert q._contents.packed.encoding.layout == PLANES.name
        return q

    with qr.use_backend(backend_for(90)):
        assert_all_is_written(in_planes)
