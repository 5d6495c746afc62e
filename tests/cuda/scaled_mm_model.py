"""A model of CUDA's `torch._scaled_mm` for the interpreter. It refuses what that refuses; the CPU's own takes more."""

import torch


def _spread_scales(a, b, scale_a, scale_b):
    (m, k), n = a.shape, b.shape[1]
    if scale_a.numel() == scale_b.numel() == 1:
        return scale_a, scale_b
    assert b.dtype == torch.float8_e4m3fn
    if (scale_a.shape, scale_b.shape) == ((m, 1), (1, n)):
        assert scale_a.is_contiguous() and scale_b.is_contiguous()
        return scale_a, scale_b
    assert m % 4 == 0 and k % 512 == 0
    assert (scale_a.shape, scale_a.stride()) == ((m, k // 128), (1, m))
    assert (scale_b.shape, scale_b.stride()) == ((k // 128, n // 128), (1, k // 128))
    return scale_a.repeat_interleave(128, 1), scale_b.repeat_interleave(128, 0).repeat_interleave(128, 1)


def scaled_mm(a, b, scale_a, scale_b, *, bias=None, out_dtype, use_fast_accum=False):
    assert a.dim() == b.dim() == 2 and a.shape[1] == b.shape[0]
    assert a.is_contiguous() and b.t().is_contiguous()
    assert b.shape[0] % 16 == b.shape[1] % 16 == 0
    assert {a.dtype, b.dtype} in ({torch.float8_e4m3fn}, {torch.float8_e4m3fn, torch.float8_e5m2})
    assert scale_a.dtype == scale_b.dtype == torch.float32
    assert all(tensor.data_ptr() % 16 == 0 for tensor in (a, b, scale_a, scale_b))
    assert bias is None or (bias.dtype == out_dtype != torch.float32)
    assert not use_fast_accum
    scale_a, scale_b = _spread_scales(a, b, scale_a, scale_b)
    y = (a.float() * scale_a) @ (b.float() * scale_b)
    return (y if bias is None else y + bias).to(out_dtype)
