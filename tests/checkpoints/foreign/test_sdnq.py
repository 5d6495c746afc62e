import pytest
import torch
from torch import nn

import qruntime as qr
from tests.checkpoints.foreign.files import check_linear, codes, fp8, load_layer, scales, streams, write
from tests.checkpoints.foreign.variants import rotated

N, K = 32, 48
# Each byte from its lowest bit to its highest; "61" is bit 1 of code 6.
LAYOUTS = {
    3: ["00 01 02 30 31 32 60 61", "10 11 12 40 41 42 70 71", "20 21 22 50 51 52 62 72"],
    5: [
        "00 01 02 03 04 50 51 52",
        "10 11 12 13 14 60 61 62",
        "20 21 22 23 24 70 71 72",
        "30 31 32 33 34 53 54 74",
        "40 41 42 43 44 63 64 73",
    ],
    6: ["00 01 02 03 04 05 34 35", "10 11 12 13 14 15 32 33", "20 21 22 23 24 25 30 31"],
    7: [" ".join([*(f"{byte}{bit}" for bit in range(7)), f"7{6 - byte}"]) for byte in range(7)],
}


def pack(q, bits):
    if bits not in LAYOUTS:
        return streams(q.reshape(1, -1), bits, torch.uint8)[0].to(torch.int64 if bits == 1 else torch.uint8)
    rows = q.reshape(-1, 4 if bits == 6 else 8)
    data = [
        sum(((rows[:, int(code)] >> int(bit)) & 1) << at for at, (code, bit) in enumerate(byte.split()))
        for byte in LAYOUTS[bits]
    ]
    return torch.stack(data, -1).to(torch.uint8)


def config(name, **more):
    return dict(quant_method="sdnq", weights_dtype=name, group_size=0, **more)


@pytest.mark.parametrize("name", [*(f"int{bits}" for bits in range(2, 8)), *(f"uint{bits}" for bits in range(1, 9))])
def test_widths(tmp_path, name):
    bits = int(name[-1])
    q, scale, offset = codes(bits, N, 3, 16), scales(N, 3, 1), torch.randn(N, 3, 1)
    tensors = dict(weight=pack(q, bits), scale=scale) | (dict(zero_point=offset) if name[0] == "u" else {})
    weight = q * scale + offset if name[0] == "u" else (q - (1 << (bits - 1))) * scale
    check_linear(write(tmp_path, tensors, config(name)), weight.flatten(1), f"{name}-g16")


@pytest.mark.parametrize(
    ("exponent", "mantissa", "element"), [(2, 1, "mxfp4"), (2, 2, "int6"), (3, 3, "fp8"), (5, 1, "e5m2")]
)
def test_small_floats(tmp_path, exponent, mantissa, element):
    bits = 1 + exponent + mantissa
    q, scale = codes(bits, N, K), scales(N, 1)
    power, fraction = (q >> mantissa) % 2**exponent, q % 2**mantissa / 2**mantissa
    values = (
        (fraction + (power > 0)) * 2.0 ** (power.clamp(min=1) - 2 ** (exponent - 1) + 1) * (1 - 2 * (q >> (bits - 1)))
    )
    write(tmp_path, dict(weight=pack(q, bits), scale=scale), config(f"float{bits}_e{exponent}m{mantissa}fn"))
    check_linear(tmp_path, values * scale, f"{element}-channel")


@pytest.mark.parametrize(("name", "dtype"), [("int8", torch.int8), ("fp8", torch.float8_e4m3fn)])
@pytest.mark.parametrize(("rows", "scale_rows"), [(N, N), (K, K), (K, 1)])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_transposed_with_low_rank(tmp_path, name, dtype, rows, scale_rows, is_transposed):
    q, scale, up, down = fp8(rows, K, dtype=dtype), scales(scale_rows, 1), torch.randn(rows, 4), torch.randn(4, K)
    tensors = {k: t.T if is_transposed else t for k, t in dict(weight=q, scale=scale, svd_up=up, svd_down=down).items()}
    layer = load_layer(write(tmp_path, tensors, config(name, use_quantized_matmul=is_transposed)), (rows, K))
    assert layer.weight.input_format == (qr.Format.parse(name) if is_transposed else None)
    torch.testing.assert_close(layer(torch.eye(K)).T, q.float() * scale + up @ down, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("make", "view", "grid"),
    [
        (lambda: nn.Conv2d(16, 6, 1, bias=False), (6, 2, 8, 1, 1), (6, 2, 1, 1, 1)),
        (lambda: nn.Conv2d(16, 6, (3, 2), padding=1, bias=False), (6, 16, 3, 2), (6, 1, 3, 2)),
        (lambda: nn.Conv1d(16, 6, 3, stride=2, groups=2, bias=False), (6, 2, 4, 3), (6, 2, 1, 3)),
        (lambda: nn.ConvTranspose2d(16, 6, 2, groups=2, bias=False), (16, 3, 2, 2), (1, 3, 2, 2)),
    ],
)
@pytest.mark.parametrize("rank", [0, 2])
def test_convolutions(tmp_path, make, view, grid, rank):
    twin, q, scale, offset = make(), codes(4, *view), scales(*grid), torch.randn(grid)
    up, down = torch.randn(len(q), rank), torch.randn(rank, q[0].numel())
    twin.weight.data = (q * scale + offset + (up @ down).view(view)).view(twin.weight.shape)
    tensors = dict(weight=pack(q, 4), scale=scale, zero_point=offset) | (dict(svd_up=up, svd_down=down) if rank else {})
    layer = load_layer(write(tmp_path, tensors, config("uint4", quant_conv=True)), make())
    x = torch.randn(2, 16, *[5] * (twin.weight.dim() - 2))
    torch.testing.assert_close(layer(x), twin(x), rtol=1e-4, atol=1e-4)
    qr.save(nn.ModuleDict({"proj": layer}), tmp_path / "ours")
    assert torch.equal(load_layer(tmp_path / "ours", make())(x), layer(x))


@pytest.mark.parametrize("kernel", [1, 3])
def test_rotated_convolutions(tmp_path, kernel):
    q, scale, layer = codes(4, 6, 16, kernel), scales(6, 1, kernel), nn.Conv1d(16, 6, kernel, bias=False)
    write(tmp_path, dict(weight=pack(q, 4), scale=scale), config("int4", quant_conv=True, use_hadamard=True))
    qr.load_into(nn.ModuleDict({"proj": layer}), tmp_path)
    x, weight = torch.randn(2, 16, 5), rotated(((q - 8) * scale).flatten(1), 16).view(q.shape)
    torch.testing.assert_close(layer(x), nn.functional.conv1d(x, weight))
    assert isinstance(layer.weight, qr.QTensor) == (kernel == 1)


@pytest.mark.parametrize(
    "exception",
    [
        dict(modules_dtype_dict={"int6": ["proj"]}),
        dict(modules_dtype_dict={"int2": ["other"], "minimum_6bit": [".pr"]}),
        dict(modules_quant_config={"p*.weight": {"weights_dtype": "int6"}}),
    ],
)
def test_a_type_for_one_layer(tmp_path, exception):
    q, scale = codes(6, N, K), scales(N, 1)
    write(tmp_path, dict(weight=pack(q, 6), scale=scale), config("uint4", **exception))
    check_linear(tmp_path, (q - 32) * scale, "int6")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"use_codebook": True}, "use_codebook"),
        *(({key: "uint8"}, key) for key in ("scale_dtype", "zero_point_dtype")),
        *(({"weights_dtype": name}, name) for name in ("int12", "float8_e3m4fn", "int5")),
        ({"weights_dtype": "uint4"}, "zero_point"),
    ],
)
def test_refusals(tmp_path, change, cause):
    write(tmp_path, dict(weight=pack(codes(4, N, K), 4), scale=scales(N, 1)), config("int4") | change)
    with pytest.raises(qr.CheckpointError, match=cause):
        load_layer(tmp_path, (N, K))


@pytest.mark.parametrize(("name", "rows", "part"), [("int6", N, "weight"), ("int8", N, "weight"), ("int8", K, "scale")])
def test_a_transposed_tensor_is_refused(tmp_path, name, rows, part):
    weight = fp8(rows, K, dtype=torch.int8) if name == "int8" else pack(codes(6, rows, K), 6)
    tensors = dict(weight=weight, scale=scales(rows, 1))
    write(tmp_path, tensors | {part: tensors[part].T}, config(name))
    with pytest.raises(qr.CheckpointError, match=r"has the shape|is transposed"):
        load_layer(tmp_path, (rows, K))
