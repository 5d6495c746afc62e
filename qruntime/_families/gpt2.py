"""GPT-2: learned positions, and layer norms."""

from typing import Any

from qruntime._lowering.blocks import attend
from qruntime._lowering.family import Decoder, two_layer_mlp
from qruntime._lowering.graph import Expr, Graph


def gpt2(g: Graph, model: Any) -> Expr:
    def block(layer: Any, x: Expr) -> Expr:
        q, k, v = g.linear(layer.attn.c_attn, g.norm(layer.ln_1, x)).chunk(3)
        x = x + g.linear(layer.attn.c_proj, attend(g, layer.attn, q, k, v, layer.attn.head_dim))
        return x + two_layer_mlp(g, layer.mlp.c_fc, layer.mlp.act, layer.mlp.c_proj, g.norm(layer.ln_2, x))

    x = g.embed_tokens(model.wte) + g.embedding(model.wpe, g.positions())
    return g.norm(model.ln_f, g.stack(model.h, x, block))


FAMILIES = [Decoder({"GPT2Model": "GPT2LMHeadModel"}, gpt2)]
