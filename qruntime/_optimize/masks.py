"""Read the attention masks that transformers has made, where they hide no more than a program can."""

from typing import Any

import torch
from torch import Tensor

from qruntime._lowering.weights import Unsupported

_UNUSUAL = "its attention mask is more than padding"


def _seen(mask: Any, batch: int, tokens: int) -> Tensor:
    """bool `[batch, queries, keys]`, from a mask for each pair of tokens."""
    if type(mask) is not Tensor or mask.dim() != 4 or mask.shape[:3] not in ((batch, 1, tokens), (1, 1, tokens)):
        raise Unsupported(_UNUSUAL)
    if mask.dtype != torch.bool and not ((mask == 0) | (mask <= torch.finfo(mask.dtype).min)).all():
        raise Unsupported(_UNUSUAL)
    return (mask if mask.dtype == torch.bool else mask == 0)[:, 0].expand(batch, -1, -1)


def encoder_key_mask(mask: Any, causal: bool, batch: int, tokens: int) -> Tensor | None:
    """bool `[batch, tokens]`, or None if it hides no key."""
    if type(mask) is Tensor and mask.shape == (batch, tokens):
        if mask.all():
            return None
        if not mask.any(1).all():  # What attention gives then depends on its implementation.
            raise Unsupported("its attention mask hides all of a sequence")
        return mask != 0
    seen = _seen(mask, batch, tokens)
    keys = seen[:, -1]
    implied = keys[:, None].expand_as(seen)
    if seen.shape[2] != tokens or not (
        torch.equal(seen, implied.tril() if causal else implied) and seen[:, 0].any(1).all()
    ):
        raise Unsupported(_UNUSUAL)
    return keys


def read_layer_masks(
    masks: dict[str, Any], window: int | None, earlier: Tensor | None, batch: int, past: int, tokens: int
) -> tuple[Tensor | None, dict[str, Tensor]]:
    """From a vision-language model's mask for each type of layer, in which an image's tokens may see each other.

    Gives the 2-D padding mask, and how far ahead each token sees wherever any does. `earlier` is the padding mask of
    the past, if it is known.
    """
    if masks.keys() - {"full_attention", "sliding_attention"}:
        raise Unsupported(_UNUSUAL)
    seen = {kind: _seen(mask, batch, tokens) for kind, mask in masks.items() if mask is not None}
    if not seen:
        return None, {}
    widest = max(seen.values(), key=lambda each: each.shape[2])
    if not tokens <= widest.shape[2] <= past + tokens:
        raise Unsupported(_UNUSUAL)
    real = torch.ones(batch, past + tokens, dtype=torch.bool, device=widest.device)
    real[:, past:] = widest[:, :, -tokens:].diagonal(dim1=1, dim2=2)
    if earlier is not None:
        real[:, :past] = earlier
    elif "full_attention" in seen:
        real[:, :past] = seen["full_attention"][:, -1, :past]
    aheads, columns = {}, torch.arange(past + tokens, device=real.device)
    for kind, own in seen.items():
        distances = columns[-own.shape[2] :] - columns[past:, None]
        ahead = (own * distances).amax(2, keepdim=True).clamp(min=0) * real[:, past:, None]
        implied = (distances <= ahead) & real[:, None, -own.shape[2] :]
        implied = implied & (distances > -window) if window and kind == "sliding_attention" else implied
        if not torch.equal(own[real[:, past:]], implied[real[:, past:]]):
            raise Unsupported(_UNUSUAL)
        if ahead.any():
            aheads[f"ahead_{kind.removesuffix('_attention')}"] = ahead
    return real, aheads
