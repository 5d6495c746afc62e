"""Random layers as other libraries store them. Each function gives the stored tensors and the weight they stand for."""

import torch

import qruntime as qr
from tests.checkpoints.foreign.files import E2M1, codes, fp8, json_tensor, nibbles, scales, spread, streams

TABLES = {
    "nf4": torch.tensor(qr.Format.parse("nf4").table),
    "fp4": torch.tensor([0, 0.0625, 8, 12, 4, 6, 2, 3, 0, -0.0625, -8, -12, -4, -6, -2, -3]) / 12,
}


def four_bits(kind, shape, block, is_nested):
    count = shape[0] * shape[1]
    q, blocks = codes(4, count + count % 2), -(-count // block)
    state, absmax = dict(quant_type=kind, blocksize=block, dtype="float32", shape=shape), scales(blocks)
    parts = dict(absmax=absmax, quant_map=TABLES[kind])
    if is_nested:
        inner, table, outer = codes(8, blocks), torch.linspace(-1, 1, 256), scales(-(-blocks // 4))
        absmax = table[inner] * outer.repeat_interleave(4)[:blocks] + 0.2
        parts |= dict(absmax=inner.to(torch.uint8), nested_quant_map=table, nested_absmax=outer)
        state |= dict(nested_blocksize=4, nested_dtype="float32", nested_offset=0.2)
    parts[f"quant_state.bitsandbytes__{kind}"] = json_tensor(**state)
    tensors = {"weight": nibbles(q, high_first=True)[:, None]} | {f"weight.{name}": t for name, t in parts.items()}
    return tensors, (TABLES[kind][q[:count]] * absmax.repeat_interleave(block)[:count]).view(shape)


def gptq(bits, group=32, *, version=1, zeros=None, shuffle=False, shape=(32, 96)):
    rows, columns = shape
    index = torch.arange(columns) // group
    index = index[torch.randperm(columns, generator=torch.Generator().manual_seed(int(shuffle)))] if shuffle else index
    q, scale = codes(bits, columns, rows), scales(-(-columns // group), rows, dtype=torch.float16)
    zeros = codes(bits, *scale.shape) if zeros is None else torch.full(scale.shape, zeros)
    stored = (zeros - int(version == 1)) % (1 << bits)
    tensors = dict(qweight=streams(q.T, bits).T, qzeros=streams(stored, bits), scales=scale, g_idx=index.int())
    return tensors, ((q - zeros[index]) * scale.float()[index]).T


def awq(group, shape=(32, 96), zeros=None):
    rows, columns = shape

    def words(values):
        return streams(values.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    q, zeros, scale = (
        codes(4, columns, rows),
        codes(4, columns // group, rows) if zeros is None else torch.full((columns // group, rows), zeros),
        scales(columns // group, rows, dtype=torch.float16),
    )
    index = torch.arange(columns) // group
    return dict(qweight=words(q), qzeros=words(zeros), scales=scale), ((q - zeros[index]) * scale.float()[index]).T


def tiled(grid):
    rows, columns = -(-len(grid) // 128) * 128, -(-grid.shape[1] // 4) * 4
    r, c = torch.meshgrid(torch.arange(len(grid)), torch.arange(grid.shape[1]), indexing="ij")
    flat = torch.zeros(rows * columns, dtype=torch.uint8)
    flat[(r // 128 * columns // 4 + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4] = grid.view(torch.uint8)
    return flat.view(rows, columns).view(grid.dtype)


def llm_int8(shape):
    q, absmax = fp8(*shape, dtype=torch.int8), scales(shape[0]) * 10
    return dict(weight=q, SCB=absmax), q * absmax[:, None] / 127


def scaled_bytes(shape, dtype, scale_name="weight_scale", block=None):
    """By default with one scale for each row."""
    block = block or (1, shape[1])
    q, scale = fp8(*shape, dtype=dtype), scales(shape[0] // block[0], shape[1] // block[1]) / 10
    return {"weight": q, scale_name: scale}, q.float() * spread(scale, shape, block)


def comfy_nvfp4(shape):
    q, scale = codes(4, *shape), fp8(shape[0], shape[1] // 16)
    tensors = dict(weight=nibbles(q, high_first=True), weight_scale=tiled(scale), weight_scale_2=torch.tensor(0.002))
    return tensors | dict(comfy_quant=json_tensor(format="nvfp4")), E2M1[q] * spread(scale, shape, (1, 16)) * 0.002


def compressed_int4(shape):
    q, zeros = codes(4, *shape), codes(4, shape[0], shape[1] // 16)
    scale = scales(*zeros.shape) / 2
    tensors = dict(weight_packed=streams(q, 4), weight_scale=scale, weight_zero_point=streams(zeros.T, 4).T)
    weight = (q - spread(zeros, shape, (1, 16))) * spread(scale, shape, (1, 16))
    return tensors | dict(weight_shape=torch.tensor(shape)), weight


def compressed_nvfp4(shape):
    q, scale = codes(4, *shape), fp8(shape[0], shape[1] // 16).float().abs().to(torch.float8_e4m3fn)
    tensors = dict(weight_packed=nibbles(q), weight_scale=scale, weight_global_scale=torch.tensor([300.0]))
    return tensors, E2M1[q] * spread(scale, shape, (1, 16)) / 300


def gpt_oss_experts(shape):
    """The tensors' names continue that of the stack, which is `[E, K, N]`."""
    experts, inputs, outputs = shape
    q, exponents = codes(4, experts, outputs, inputs // 32, 32), codes(2, experts, outputs, inputs // 32) + 120
    weight = (E2M1[q] * 2.0 ** (exponents[..., None] - 127)).flatten(-2).mT
    return dict(_blocks=nibbles(q), _scales=exponents.to(torch.uint8)), weight


def quanto_int4(shape):
    q = codes(4, *shape).view(-1, 16)
    scale, (low, high) = scales(len(q), 1) / 2, q.chunk(2)
    tensors = {"_data._data": (low + (high << 4)).to(torch.uint8), "_scale": scale, "_shift": 8 * scale}
    return {f"weight.{name}": tensor for name, tensor in tensors.items()}, ((q - 8) * scale).view(shape)


def sdnq_with_low_rank(shape):
    q, scale = codes(4, shape[0], shape[1] // 16, 16), scales(shape[0], shape[1] // 16, 1) / 2
    up, down = torch.randn(shape[0], 4) / 4, torch.randn(4, shape[1]) / 4
    tensors = dict(weight=nibbles(q.flatten()), scale=scale, zero_point=-8 * scale, svd_up=up, svd_down=down)
    return tensors, ((q - 8) * scale).flatten(1) + up @ down
