"""The families of language models, and how each is read. Nothing else knows their layers' names."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from qruntime._blocks.reading import Reader, Unreadable
from qruntime._dispatch.blocks import Attention, FeedForward, Residual, Transformer
from qruntime._model.hosts import has_usual_gate

_QUICK_GELU_FACTOR = 1.702


@dataclass(frozen=True)
class Family:
    """How a family differs from Llama, where its layers do not show that themselves."""

    heads: dict[str, str]
    """Its classes with a language head, each with its path to the base model."""
    windows: Literal["none", "all", "by type"] = "none"
    has_multipliers: bool = False
    is_gemma: bool = False
    """Norms on both sides of each branch, with weights around zero; and a rotary embedding for each type of layer."""
    unused_if_zero: tuple[str, ...] = field(default=())
    """Arguments that change nothing while they are all zeros."""


def _family(name: str, **options: Any) -> tuple[str, Family]:
    return f"{name}Model", Family({f"{name}ForCausalLM": "model"}, **options)


FAMILIES = dict(
    [
        _family("Llama"),
        _family("Mistral", windows="all"),
        _family("Qwen2", windows="by type"),
        _family("Qwen3", windows="by type"),
        _family("Phi3", windows="all"),
        _family("Granite", has_multipliers=True),
        _family("GraniteMoe", has_multipliers=True),
        _family("Mixtral", windows="all"),
        _family("Qwen3Moe", windows="all"),
        _family("Olmoe"),
        _family("GptOss", windows="by type"),
        ("GPT2Model", Family({"GPT2LMHeadModel": "transformer"})),
        (
            "Gemma3TextModel",
            Family(
                {"Gemma3ForCausalLM": "model", "Gemma3ForConditionalGeneration": "model.language_model"},
                windows="by type",
                is_gemma=True,
                unused_if_zero=("token_type_ids",),
            ),
        ),
    ]
)
"""By the class of the base model."""


@dataclass(frozen=True)
class Decoder:
    """A base model as it was read, with the layers that a call still needs."""

    transformer: Transformer
    layers: Any
    embedding: Any
    input_scale: float = 1.0
    """For embeddings that the caller or the `embedding` layer gives."""
    reads_ids: bool = True
    """Whether the first of the transformer's embeddings is the tokens'. Any other is the positions'."""
    rotary: Any = None
    rotary_kinds: tuple[str | None, ...] = ()


def read_decoder(reader: Reader, family: Family, base: Any, head: Any | None) -> Decoder:
    config = reader.own(base).config
    is_causal = getattr(config, "is_causal", None) is not False and not getattr(
        config, "use_bidirectional_attention", None
    )
    if not is_causal or getattr(config, "add_cross_attention", False):
        raise Unreadable("its attention is not plain causal attention")
    decoder = _read_gpt2(reader, base) if hasattr(base, "wte") else _read_llama(reader, family, base)
    if len(decoder.layers) != config.num_hidden_layers or not decoder.layers:
        raise Unreadable(f"it has {len(decoder.layers)} layers, and its config says {config.num_hidden_layers}")
    if head is None:
        return decoder
    transformer = replace(
        decoder.transformer,
        head=reader.linear(head.lm_head),
        head_scale=1 / config.logits_scaling if family.has_multipliers else 1.0,
        head_cap=getattr(head.config, "final_logit_softcapping", None) if family.is_gemma else None,
    )
    return replace(decoder, transformer=transformer)


def _read_gpt2(reader: Reader, base: Any) -> Decoder:
    blocks = []
    for layer in map(reader.own, base.h):
        attention, mlp = reader.own(layer.attn), reader.own(layer.mlp)
        first = Attention(
            Residual(reader.norm(layer.ln_1)),
            reader.linears(attention, "c_attn"),
            reader.linear(attention.c_proj),
            *(attention.num_heads, attention.num_heads, attention.head_dim, attention.scaling),
        )
        up, down = reader.linears(mlp, "c_fc"), reader.linear(mlp.c_proj)
        second = FeedForward(Residual(reader.norm(layer.ln_2)), up, down, reader.activation(mlp, "act"), "none")
        blocks.append((first, second))
    tokens, positions = reader.table(base.wte), reader.table(base.wpe)
    if positions is None:
        raise reader.refuse(base.wpe, "is not stored row by row")
    tables = [(table, 1.0) for table in (tokens, positions) if table is not None]
    transformer = Transformer(base.embed_dim, blocks, tables, last_norm=reader.norm(base.ln_f))
    return Decoder(transformer, base.h, base.wte, reads_ids=tokens is not None)


def _read_llama(reader: Reader, family: Family, base: Any) -> Decoder:
    config, offset = base.config, float(family.is_gemma)
    kinds = tuple(sorted(set(config.layer_types))) if family.is_gemma else (None,)
    blocks = []
    for index, layer in enumerate(map(reader.own, base.layers)):
        names = ["input_layernorm", None, "post_attention_layernorm", None]
        if family.is_gemma:
            names[1:] = "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm"
        norms = [reader.norm(getattr(layer, name), offset) if name else None for name in names]
        scale = layer.residual_multiplier if family.has_multipliers else 1.0
        kind = config.layer_types[index] if family.windows == "by type" else None
        attention = replace(
            _attention(reader, reader.own(layer.self_attn), Residual(norms[0], norms[1], scale=scale), offset),
            window=config.sliding_window if family.windows == "all" or kind == "sliding_attention" else None,
            rotary=kinds.index(kind) if family.is_gemma else 0,
        )
        mlp = reader.own(layer.mlp if hasattr(layer, "mlp") else layer.block_sparse_moe)
        blocks.append((attention, _feed_forward(reader, mlp, Residual(norms[2], norms[3], scale=scale))))

    embedding, input_scale = base.embed_tokens, base.embedding_multiplier if family.has_multipliers else 1.0
    table = reader.table(embedding)
    scale = embedding.embed_scale.to(embedding.weight.dtype).item() if family.is_gemma else input_scale
    tables = [] if table is None else [(table, scale)]
    transformer = Transformer(config.hidden_size, blocks, tables, last_norm=reader.norm(base.norm, offset))
    return Decoder(
        transformer, base.layers, embedding, input_scale, table is not None, reader.own(base.rotary_emb), kinds
    )


def _attention(reader: Reader, layer: Any, residual: Residual, norm_offset: float) -> Attention:
    config, has_norms = layer.config, hasattr(layer, "q_norm")
    return Attention(
        residual,
        reader.linears(layer, "qkv_proj", "q_proj", "k_proj", "v_proj"),
        reader.linear(layer.o_proj),
        *(config.num_attention_heads, config.num_key_value_heads, layer.head_dim, layer.scaling),
        query_norm=reader.norm(layer.q_norm, norm_offset) if has_norms else None,
        key_norm=reader.norm(layer.k_norm, norm_offset) if has_norms else None,
        clip=config.clip_qkv if hasattr(type(config), "clip_qkv") else None,
        sinks=reader.floats(getattr(layer, "sinks", None), config.num_attention_heads),
    )


def _feed_forward(reader: Reader, mlp: Any, residual: Residual) -> FeedForward:
    if not hasattr(mlp, "experts"):
        up, down = reader.linears(mlp, "gate_up_proj", "gate_proj", "up_proj"), reader.linear(mlp.down_proj)
        return FeedForward(residual, up, down, reader.activation(mlp, "act_fn", "activation_fn"))
    experts, router = reader.own(mlp.experts), reader.own(mlp.router if hasattr(mlp, "router") else mlp.gate)
    up_stack, down = (
        reader.projection(experts, name, getattr(experts, f"{name}_bias", None), experts.is_transposed)
        for name in ("gate_up_proj", "down_proj")
    )
    gate: dict[str, Any]
    if has_usual_gate(experts):
        gate = dict(activation=reader.activation(experts, "act_fn"))
    elif getattr(experts, "alpha", None) == _QUICK_GELU_FACTOR:
        gate = dict(activation="quick_gelu", gating="pairs", limit=experts.limit)
    else:
        raise reader.refuse(experts, "has a gate that is not supported")
    return FeedForward(
        residual,
        (up_stack,),
        down,
        **gate,
        router=reader.projection(router, "weight", getattr(router, "bias", None)),
        top_k=router.top_k,
        renormalizes=getattr(router, "norm_topk_prob", True),
    )
