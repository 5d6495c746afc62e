"""A whole transformer in plain fp32 torch. It is the oracle for other backends, and `optimize` never chooses it."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from qruntime.backend import (
    ACTIVATIONS,
    Attention,
    BlocksKernel,
    FeedForward,
    Format,
    Norm,
    Packed,
    Projection,
    Residual,
    RunStep,
    Step,
    Tiles,
    Transformer,
    rotate,
)
from qruntime_reference.rounding import choose_scales, encode


def _floats(weight: Packed | Tensor) -> Tensor:
    return weight.to_quantized().values() if isinstance(weight, Packed) else weight.float()


def _rounded(x: Tensor, format: Format | None, scale: Tensor | None) -> Tensor:
    if format is None:
        return x
    static = None if scale is None else scale.reshape(()).expand(format.scale_shape(x.shape))
    return encode(x, format, *choose_scales(x, format, static)).values()


def _project(p: Projection, x: Tensor, experts: Tensor | None = None) -> Tensor:
    """x is `[rows, K]`. For a stack, `experts` says which matrix each row goes to."""

    def own(tensor: Tensor) -> Tensor:
        return tensor if experts is None else tensor[experts]

    def product(matrix: Tensor, rows: Tensor) -> Tensor:
        return rows @ matrix.T if experts is None else (matrix[experts] @ rows.unsqueeze(2)).squeeze(2)

    moved = x if p.channel_scale is None else x * own(p.channel_scale)
    if p.permutation is not None:
        moved = moved.gather(1, own(p.permutation).expand_as(moved))
    if p.rotation:
        moved = rotate(moved, p.rotation)
    y = product(_floats(p.weight), _rounded(moved, p.input_format, p.input_scale))
    if p.bias is not None:
        y = y + own(p.bias)
    if p.up is not None and p.down is not None:
        y = y + product(p.up.float(), product(p.down.float(), x))
    return _rounded(y, p.output_format, p.output_scale)


def _normalize(norm: Norm | None, x: Tensor) -> Tensor:
    if norm is None:
        return x
    rows = x.unflatten(-1, (-1, len(norm.weight)))
    rows = rows - rows.mean(-1, keepdim=True) if norm.centered else rows
    rows = (
        rows
        * (rows.square().mean(-1, keepdim=True) + norm.epsilon).rsqrt()
        * (norm.weight.float() + norm.weight_offset)
    )
    return (rows if norm.bias is None else rows + norm.bias).flatten(-2)


def _join(residual: Residual, x: Tensor, branch: Tensor) -> Tensor:
    branch = _normalize(residual.after, branch) * residual.scale
    return _normalize(
        residual.after_sum, x + (branch if residual.channel_scale is None else branch * residual.channel_scale)
    )


def _turn(heads: Tensor, positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
    angles = positions[:, None, :, None].float() * frequencies
    cosine, sine = angles.cos() * scale, angles.sin() * scale
    a, b, rest = heads.tensor_split((len(frequencies), 2 * len(frequencies)), -1)
    return torch.cat([a * cosine - b * sine, b * cosine + a * sine, rest], -1)


def _attention(a: Attention, x: Tensor, step: Step, cache: Tiles) -> Tensor:
    sizes = [count * a.head_size for count in (a.heads, a.kv_heads, a.kv_heads)]
    q, k, v = torch.cat([_project(p, x) for p in a.qkv], 1).split(sizes, 1)
    parts = [_normalize(a.query_norm, q), _normalize(a.key_norm, k), v]
    parts = [part.clamp(-a.clip, a.clip) if a.clip else part for part in parts]
    q, k, v = (part.reshape(step.batch, step.tokens, -1, a.head_size).transpose(1, 2) for part in parts)
    end = step.past + step.tokens
    new = torch.arange(step.past, end, device=x.device)
    if a.rotary is not None:
        positions = new.unsqueeze(0) if step.positions is None else step.positions
        q, k = (_turn(part, positions, *step.rotaries[a.rotary]) for part in (q, k))
    cache.write(step.past, k, v)

    first = max(step.past - a.window + 1, 0) if a.window else 0
    k, v = (part.repeat_interleave(a.heads // a.kv_heads, 1) for part in cache.read(range(first, end)))
    ages = new.unsqueeze(1) - torch.arange(first, end, device=x.device)
    seen = (ages >= (0 if a.causal else -end)) & (ages < (a.window or end))
    if step.mask is not None:
        seen = seen & step.mask[:, None, None, first:]
    scores = q @ k.mT * a.scale + (0 if step.bias is None else step.bias[..., first:])
    scores = scores.masked_fill(~seen, -torch.inf)
    if a.sinks is not None:
        scores = torch.cat([scores, a.sinks.float().view(-1, 1, 1).expand(*scores.shape[:-1], 1)], -1)
    weights = scores.softmax(-1)[..., : end - first].masked_fill(~seen, 0)
    return _project(a.output, (weights @ v).transpose(1, 2).flatten(2).flatten(0, 1))


def _feed_forward(f: FeedForward, x: Tensor) -> Tensor:
    def branch(rows: Tensor, experts: Tensor | None) -> Tensor:
        y = torch.cat([_project(p, rows, experts) for p in f.up], 1)
        if f.gating == "pairs":
            y = torch.cat([y[:, ::2].clamp(max=f.limit), y[:, 1::2].clamp(-f.limit, f.limit) + 1], 1)
        gate, up = (y, 1) if f.gating == "none" else y.chunk(2, 1)
        return _project(f.down, ACTIVATIONS[f.activation](gate) * up, experts)

    if f.router is None:
        return branch(x, None)
    weights, experts = _project(f.router, x).softmax(1).topk(f.top_k)
    if f.renormalizes:
        weights = weights / weights.sum(1, keepdim=True)
    results = branch(x.repeat_interleave(f.top_k, 0), experts.flatten())
    return (results.unflatten(0, weights.shape) * weights.unsqueeze(2)).sum(1)


def _run(model: Transformer, step: Step) -> Tensor:
    x: Tensor | float = 0.0 if step.x is None else step.x
    for (table, scale), ids in zip(model.embeddings, step.ids, strict=True):
        if ids is not None:
            x = x + F.embedding(ids, _floats(table)) * scale
    assert isinstance(x, Tensor)
    x = _normalize(model.first_norm, x.flatten(0, 1))
    for (attention, feed_forward), cache in zip(model.blocks, step.caches, strict=True):
        first, second = attention.residual, feed_forward.residual
        x = _join(first, x, _attention(attention, _normalize(first.before, x), step, cache))
        x = _join(second, x, _feed_forward(feed_forward, _normalize(second.before, x)))
    x = _normalize(model.last_norm, x.unflatten(0, (step.batch, step.tokens))[:, step.tokens - step.kept :])
    if model.head is None:
        return x
    if not step.kept:
        return x.new_empty(step.batch, 0, model.head.outputs)
    y = _project(model.head, x.flatten(0, 1)).unflatten(0, x.shape[:2]) * model.head_scale
    return (y / model.head_cap).tanh() * model.head_cap if model.head_cap else y


class Blocks(BlocksKernel):
    name = "blocks"

    def bind(self, model: Transformer) -> RunStep:
        return functools.partial(_run, model)
