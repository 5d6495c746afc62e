"""Conversions that are exact on every GPU, and the activations."""

import triton
import triton.language as tl


@triton.jit
def as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def magnitude_bits(values: tl.tensor) -> tl.tensor:
    """fp32 sizes as integers. They keep their order with NaN the greatest, while a float maximum drops NaN."""
    return values.to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def round_half_even(values: tl.tensor) -> tl.tensor:
    """For fp32 below 2**22: at 1.5 * 2**23, floats are one apart."""
    return (values + 12582912.0) - 12582912.0


@triton.jit
def to_int8_values(values: tl.tensor, LOWEST: tl.constexpr) -> tl.tensor:
    """Saturate and round, still in fp32. NaN gives 0."""
    return round_half_even(tl.where(values == values, tl.minimum(tl.maximum(values, LOWEST), 127.0), 0.0))


@triton.jit
def decode_float8(codes: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """The `Coding` or `Rounding`'s fp8, as uint8 where the hardware lacks the type, to fp16 or fp32."""
    F: tl.constexpr = SPEC.float8
    if F.in_hardware:
        values = codes.to(tl.float16)
    elif F.mantissa_bits == 2 and not F.unsigned_zero:
        values = (codes.to(tl.uint16) << 8).to(tl.float16, bitcast=True)
    else:
        # With exponent and mantissa moved to fp32's, only the bias is off, for subnormals too.
        bits = codes.to(tl.int32)
        moved = ((bits & 0x7F) << (23 - F.mantissa_bits)) | ((bits & 0x80) << 24)
        is_nan = (bits == 0x80) if F.unsigned_zero else ((bits & 0x7F) == 0x7F)
        values = as_float(tl.where(is_nan, 0x7FC00000, moved)) * 2.0 ** (127 - F.bias)
    return values


@triton.jit
def encode_float8(values: tl.tensor, R: tl.constexpr) -> tl.tensor:
    """fp32 to what `decode_float8` takes: saturated, rounded half to even, and NaN kept."""
    F: tl.constexpr = R.float8
    if F.in_hardware:
        codes = values.to(tl.float8e4nv if F.mantissa_bits == 3 else tl.float8e5)
    else:
        size = tl.minimum(tl.abs(values), R.largest)
        exponent = tl.maximum(magnitude_bits(size) >> 23, 128 - F.bias)
        # Floats near this power of two are as far apart as the codes near `size`, so the sum counts steps.
        anchor = (exponent + (23 - F.mantissa_bits)) << 23
        steps = magnitude_bits(size + as_float(anchor)) - anchor
        bits = steps + ((exponent - (128 - F.bias)) << F.mantissa_bits)
        sign = (values.to(tl.int32, bitcast=True) >> 24) & 0x80
        if F.unsigned_zero:
            bits = tl.where(values == values, tl.where(bits == 0, 0, bits | sign), 0x80)
        else:
            bits = tl.where(values == values, bits | sign, 0x7F)
        codes = bits.to(tl.uint8)
    return codes


@triton.jit
def activate(y: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    if NAME == "relu":
        y = tl.where(y < 0, 0.0, y)
    elif NAME == "gelu":
        y = 0.5 * y * (1 + tl.erf(y * 0.7071067811865476))
    elif NAME == "gelu_tanh":  # (1 + tanh(u)) / 2 = sigmoid(2u)
        y = y * tl.sigmoid(1.5957691216057308 * (y + 0.044715 * y * y * y))
    elif NAME == "quick_gelu":
        y = y * tl.sigmoid(1.702 * y)
    elif NAME == "relu2":
        y = tl.where(y < 0, 0.0, y * y)
    elif NAME == "sigmoid":
        y = tl.sigmoid(y)
    elif NAME == "tanh":
        y = 2 * tl.sigmoid(2 * y) - 1
    elif NAME == "softplus":  # Where 1 + e would round e away, a series takes the logarithm's place.
        e = tl.exp(-tl.abs(y))
        y = tl.where(y < 0, 0.0, y) + tl.where(e < 0.01, e * (1 - e * (0.5 - e / 3)), tl.log(1 + e))
    else:
        tl.static_assert(NAME == "silu")
        y = y * tl.sigmoid(y)
    return y
