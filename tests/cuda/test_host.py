"""The CUDA backend's host side: discovery, layout, choices and launches. Needs neither Triton nor a GPU."""

import dataclasses
import math
import subprocess
import sys
from unittest import mock

import pytest
import torch

import qruntime as qr
import qruntime_cuda
from qruntime.backend import Encoding, Format, Packed, Problem, pack_bits
from qruntime_cuda import launch, layout, tiles, tune
from qruntime_cuda.product import Product
from qruntime_cuda.scaled_mm import broken_rule, why_not_scaled_mm
from qruntime_cuda.specs import Tile
from tests.cuda.machine import backend_for, made_up_gpu

CPU, BF16, FP32 = torch.device("cpu"), torch.bfloat16, torch.float32
PLANES = layout.Planes(lambda device: made_up_gpu(90))


def linear_problem(format, input_format=None, shape=(256, 512), scale_dtype=None, **options):
    encoding, inputs = Encoding.default(Format.parse(format), scale_dtype), input_format and Format.parse(input_format)
    return dataclasses.replace(Problem("linear", CPU, encoding, shape, BF16, BF16, inputs), **options)


def test_discovery_loads_no_triton_and_starts_no_cuda():
    program = """
import sys, torch, qruntime_cuda
torch.version.cuda, torch.cuda.device_count, qruntime_cuda.find_spec = "13.0", lambda: 1, lambda name: True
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


def test_an_old_gpu_is_declined_by_name():
    with qr.use_backend(backend_for(75)), pytest.raises(qr.BackendError, match="need sm_80"):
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
    kernel = mock.MagicMock()
    monkeypatch.setattr(launch, "_triton_kernel", lambda name: kernel)
    monkeypatch.setenv("QRUNTIME_CUDA_PRECOMPILE", "0")
    problem = linear_problem("fp8", input_format, (experts, 64, 32), op="moe", activation="silu")
    problem = dataclasses.replace(problem, down_encoding=problem.encoding, down_shape=(experts, 32, 32))
    run = next(kernel for kernel in backend_for(90).kernels if kernel.op == "moe").bind(problem)
    with torch.device("meta"):
        w = Packed(problem.encoding, problem.shape, (torch.empty(1), torch.empty(1)))
        assert run(torch.empty(7, 32), w, w, torch.empty(7, 2), torch.empty(7, 2), None, None).shape == (7, 32)
    assert kernel.warmup.call_count == count


@pytest.mark.parametrize("inner", [1, 511, 1024, 4100, 28672])
def test_splits_cover_k_and_none_is_empty(inner):
    for plan in Product(linear_problem("int4-g32", shape=(128, inner)), made_up_gpu(90)).plans:
        span = plan.steps_per_split * plan.tile.k
        assert (plan.splits - 1) * span < inner <= plan.splits * span


def test_tuned_tiles_apply_to_their_product_alone(monkeypatch, tmp_path):
    monkeypatch.setenv("QRUNTIME_CUDA_TILES", str(tmp_path / "new" / "tiles.json"))
    tuned = (Tile(32, 64, 64, 4, 2),) * 4
    for words in ("int4 64x64", "int8 4x64x64 --moe"):
        for product in tune.products_of(tune.parse_arguments(words.split()), CPU, made_up_gpu(90)):
            tiles.save_tuned_tiles(product.key, tuned)
    assert len(tiles.tuned_tiles()) == 3
    assert Product(linear_problem("int4", shape=(64, 64)), made_up_gpu(90)).plans[0].tile == tuned[0]
    assert Product(linear_problem("int4", shape=(64, 128)), made_up_gpu(90)).plans[0].tile != tuned[0]
    assert Product(linear_problem("int4", shape=(64, 64)), made_up_gpu(80)).plans[0].tile != tuned[0]


@pytest.mark.parametrize("text", ["{", "[]", '{"a": [{"m": 16}]}', '{"a": []}'])
def test_a_damaged_file_of_tiles_is_ignored_with_a_warning(monkeypatch, tmp_path, text):
    (tmp_path / "tiles.json").write_text(text)
    monkeypatch.setenv("QRUNTIME_CUDA_TILES", str(tmp_path / "tiles.json"))
    with pytest.warns(UserWarning, match="tiles.json"):
        assert tiles.tuned_tiles() == {}
