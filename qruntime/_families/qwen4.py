"""Qwen4: Qwen3.5's mixers on several residual streams, sparse attention, and embeddings of hashed n-grams."""

import functools
import itertools
import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from qruntime._families.qwen3_5 import gated_attention
from qruntime._lowering.blocks import feed_forward
from qruntime._lowering.family import Decoder
from qruntime._lowering.graph import Expr, Graph
from qruntime._lowering.recurrent import causal_conv1d, gated_delta_net
from qruntime._program import BlockKeys, CausalConvOp, ConvState, DotOp, SelectBlocksOp


def read_streams(g: Graph, layer: Any, normed: Expr) -> Expr:
    """The mean of the streams, each behind a low-rank gate."""
    share = 1 / layer.hc_count
    gate = g.linear(
        layer.input_mix_weight_up, g.activation("silu", g.linear(layer.input_mix_weight_down, normed) * share)
    )
    return functools.reduce(operator.add, g.activation("sigmoid", gate, normed).chunk(layer.hc_count)) * share


def add_to_streams(g: Graph, layer: Any, x: Expr, normed: Expr, y: Expr) -> Expr:
    weights = g.activation("sigmoid", g.linear(layer.block_inject_weight, normed) * (1 / layer.hc_count))
    return x.add(y.repeat(layer.hc_count) * weights, 2)


def select_blocks(g: Graph, layer: Any, x: Expr, rope: Expr) -> Expr:
    """A block's key is the mean of its tokens' keys, with the RoPE of its first. A fixed convolution gives both."""
    dim, size = layer.index_head_dim, layer.compress_ratio
    q, k = g.linear(layer.index_qk_proj, x).split(layer.index_n_heads * dim, dim)
    cos, sin = rope.chunk(2)
    rows = k.concat(cos.repeat(2).concat(sin.repeat(2)))  # As transformers' cache holds them.
    taps = torch.zeros(rows.width, size, dtype=torch.float32, device=g.weights.device)
    taps[:dim], taps[dim:, 0] = 1 / size, 1
    pooled = g.op(CausalConvOp, rows, taps, ConvState(g.layer, size, rows.width, holds="block_tail"))
    k, _, first_rope, _ = pooled.split(dim, cos.width, rope.width, sin.width)
    q, k = g.rope(g.norm(layer.q_layernorm, q), rope, dim), g.rope(g.norm(layer.k_layernorm, k), first_rope, dim)
    return g.op(SelectBlocksOp, q, k, BlockKeys(g.layer, dim, size), layer.token_budget // size)


def ngram_embedding(g: Graph, layer: Any) -> Expr:
    """Each head hashes the last two or more tokens to a row of its own part of the table."""
    end = layer.eos_token_id
    recent = g.recent_ids(ConvState(g.layer, layer.context_len, 1, index=2, holds="ids", blank_id=end), "ple_input_ids")

    def hashed(inputs: Mapping[str, Tensor]) -> Tensor:
        ids = inputs[recent].flip(1)
        ids[:, 1:].masked_fill_((ids[:, 1:] == end).cumsum(1) > 0, end)  # No n-gram reaches into an earlier text.
        _, *hashes = itertools.accumulate((ids * layer.layer_multipliers).unbind(1), operator.xor)
        by_head = torch.stack(hashes, 1).repeat_interleave(layer.heads_per_ngram, 1)
        rows: Tensor = by_head % layer.ngram_heads_vocab_sizes + layer.ngram_heads_offsets
        return rows

    return g.embedding(layer.ngram_embedding, g.host_input(hashed, layer.ngram_heads, torch.int64))


def ngram_features(g: Graph, layer: Any, x: Expr) -> Expr:
    found, size = ngram_embedding(g, layer.ple_embedding), layer.hidden_size
    key, value = g.norm(layer.norm_key, g.linear(layer.key_proj, found)), g.linear(layer.value_proj, found)
    scores = g.op(DotOp, key, g.norm(layer.norm_query, x), size) * size**-0.5
    y = value.repeat(layer.hc_count) * g.activation("sigmoid", g.activation("signed_sqrt", scores))
    return y + causal_conv1d(g, layer.conv1d, g.norm(layer.norm_conv, y), "silu", layer.short_conv_state_len, index=1)


def qwen4(g: Graph, model: Any) -> Expr:
    g.norm_offset = 1.0
    x, rope = g.embed_tokens(model.embed_tokens).repeat(model.config.hc_count), g.rope_table(model.rotary_emb)

    def mixer(layer: Any, x: Expr) -> Expr:
        if layer.layer_type == "linear_attention":
            return gated_delta_net(g, layer.linear_attn, x)
        indexer = layer.self_attn.indexer
        blocks = select_blocks(g, indexer, x, rope)
        return gated_attention(g, layer.self_attn, x, rope, blocks=blocks, block_size=indexer.compress_ratio)

    def block(layer: Any, x: Expr) -> Expr:
        x = x if getattr(layer, "ple", None) is None else x + ngram_features(g, layer.ple, x)
        streams = layer.attn_hyper_connection
        normed = g.norm(streams.hc_norm, x)
        x = add_to_streams(g, streams, x, normed, mixer(layer, read_streams(g, streams, normed)))
        streams = layer.mlp_hyper_connection
        normed = g.norm(streams.hc_norm, x)
        return add_to_streams(g, streams, x, normed, feed_forward(g, layer.mlp, read_streams(g, streams, normed)))

    x, streams = g.stack(model.layers, x, block), model.hyper_connection_mixer
    return read_streams(g, streams, g.norm(streams.hc_norm, x))


FAMILIES = [Decoder({f"{name}TextModel": f"{name}ForCausalLM" for name in ("Qwen4", "Qwen4Moe", "Qwen4Exp")}, qwen4)]
