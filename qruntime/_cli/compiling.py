"""Compile the decoding step of a transformers model that will not change."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qruntime._model.layers import Linear
from qruntime._ops.registration import LIBRARY

# The graph calls these by number. Passing each weight through torch's dispatcher costs more than multiplying by it.
_layers: list[Linear] = []

LIBRARY.define("numbered_layer(Tensor x, int number, int width) -> Tensor")
LIBRARY.impl("numbered_layer", lambda x, number, _: Linear.forward(_layers[number], x), "CompositeExplicitAutograd")
torch.library.register_fake(
    "qruntime::numbered_layer", lambda x, _, width: x.new_empty(*x.shape[:-1], width), lib=LIBRARY
)


def _call_layer(number: int, width: int, x: Tensor) -> Tensor:
    y: Tensor = torch.ops.qruntime.numbered_layer(x, number, width)
    return y


def _one_token_attention(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any) -> Any:
    """transformers' compiled attention copies the cache for every query head. Treating the heads that share a key as
    rows of one query avoids that."""
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    batch, heads, length, width = query.shape
    is_special = any(options.get(name) is not None for name in ("position_bias", "softcap"))
    if length > 1 or is_special or mask is None or mask.shape[1] > 1:
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    rows = query.reshape(batch, key.shape[1], -1, width)
    result = F.scaled_dot_product_attention(rows, key, value, mask, scale=options.get("scaling"))
    return result.reshape(batch, 1, heads, -1), None


@contextlib.contextmanager
def compiled_decoding(model: Any) -> Iterator[dict[str, Any]]:
    """Compile the one-token steps; prompts stay eager. Yields the options that `generate` then needs.

    Meanwhile the model may not change, and no other may be compiled.
    """
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    eager = model.forward
    # Checking every layer for changes would take a sixth of a small model's step.
    unguarded = torch.compiler.skip_guard_on_all_nn_modules_unsafe
    compiled = torch.compile(
        eager, fullgraph=True, dynamic=False, options={"size_asserts": False, "guard_filter_fn": unguarded}
    )

    @functools.wraps(eager)
    def forward(**inputs: Any) -> Any:
        return (compiled if inputs["input_ids"].shape[1] == 1 else eager)(**inputs)

    _layers[:] = [module for module in model.modules() if type(module) is Linear and "forward" not in vars(module)]
    for number, layer in enumerate(_layers):
        vars(layer)["forward"] = functools.partial(_call_layer, number, layer.weight.shape[0])
    model.forward, ALL_ATTENTION_FUNCTIONS["sdpa"] = forward, _one_token_attention
    try:
        yield {"cache_implementation": "static", "disable_compile": True}
    finally:
        del model.forward, ALL_ATTENTION_FUNCTIONS["sdpa"]
        while _layers:
            del _layers.pop().forward
        torch.compiler.reset()  # Unguarded, the graph would be taken for any other model of this class.
