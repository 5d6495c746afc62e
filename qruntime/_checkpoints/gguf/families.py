"""The families of language models, with llama.cpp's name and order of rows for each of their tensors."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Place:
    """Where a file has one tensor of a model. Its shape there is `[..., N, K]`, or `[..., N]` for a vector."""

    names: tuple[str, ...]
    """The tensors whose rows it has, in order."""
    other_names: tuple[str, ...] = ()
    """The same rows, as some files divide them."""
    is_vector: bool = False
    is_transposed: bool = False
    """Whether the model has it as `[..., K, N]`."""
    heads: int = 0
    """If set, the file interleaves the two halves of each of so many heads."""
    is_paired: bool = False
    """Whether the model interleaves the rows of the two tensors."""
    shift: float = 0.0
    """What the file has added to it."""

    def order(self, rows: int) -> Tensor | None:
        """For each row of the model's, the file's row."""
        if not (self.heads or self.is_paired):
            return None
        if rows % (2 * (self.heads or 1)):
            raise ValueError(f"its {rows} rows do not divide into the halves of {self.heads or 1} heads")
        grid = (self.heads, -1, 2) if self.heads else (1, 2, -1)
        return torch.arange(rows, device="cpu").view(grid).mT.flatten()


_QKV = ("attn_q", "attn_k", "attn_v")
_OUTER = {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output"}
_NORMS = {"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"}
_ATTENTION = {f"self_attn.{name[-1]}_proj": name for name in _QKV} | {"self_attn.o_proj": "attn_output"}
_HEAD_NORMS = {"self_attn.q_norm": "attn_q_norm", "self_attn.k_norm": "attn_k_norm"}
_MLP = {f"mlp.{name}_proj": f"ffn_{name}" for name in ("gate", "up", "down")}
_LLAMA = _NORMS | _ATTENTION | _MLP
_SPARSE = _NORMS | _ATTENTION | {"mlp.gate": "ffn_gate_inp"}
_LLAMA_BIASES = (*_QKV, "attn_output", "ffn_gate", "ffn_up", "ffn_down")
_SILU = {"hidden_act": "silu"}


@dataclass(frozen=True)
class Family:
    architecture: str
    """llama.cpp's name for it."""
    model_type: str
    model_class: str
    block: dict[str, str]
    """The layers of a block, each with its name in the file."""
    biases: tuple[str, ...] = ()
    """The layers for which llama.cpp reads a bias."""
    experts: str | None = None
    """The module of a block that has them."""
    fixed: dict[str, Any] = field(default_factory=lambda: _SILU)
    """Settings that a file does not hold, with the values that llama.cpp assumes."""
    interleaves_heads: bool = False
    has_rope_factors: bool = False
    needs_head: bool = False
    """Whether llama.cpp wants the head in the file even if it is tied."""
    window_period: int = 0
    """If set, llama.cpp has a sliding window in all but the last of so many layers."""
    outer: dict[str, str] = field(default_factory=lambda: _OUTER)
    blocks_at: str = "model.layers"

    def places(self, layers: int, heads: int, kv_heads: int) -> dict[str, Place]:
        """By the model's names, for every tensor that it may have."""
        head_counts = {"attn_q": heads, "attn_k": kv_heads} if self.interleaves_heads else {}
        places: dict[str, Place] = {}
        for module, name in self.outer.items():
            places |= self._layer(module, "", name)
        for index in range(layers):
            block, prefix = f"{self.blocks_at}.{index}.", f"blk.{index}."
            for module, name in self.block.items():
                places |= self._layer(block + module, prefix, name, head_counts.get(name, 0))
            if self.experts:
                places |= self._experts(block + self.experts, prefix)
            if self.model_type == "gpt_oss":
                places[f"{block}self_attn.sinks"] = Place((f"{prefix}attn_sinks.weight",), is_vector=True)
        return places

    def _layer(self, module: str, prefix: str, name: str, heads: int = 0) -> dict[str, Place]:
        def place(suffix: str, **options: Any) -> Place:
            others = tuple(f"{prefix}{each}.{suffix}" for each in _QKV) if name == "attn_qkv" else ()
            return Place((f"{prefix}{name}.{suffix}",), others, heads=heads, **options)

        is_norm = name.endswith("norm")
        weight = place(
            "weight",
            is_vector=is_norm,
            is_transposed=self.model_type == "gpt2" and bool(prefix) and not is_norm,
            shift=float(is_norm and self.model_type == "gemma3_text"),
        )
        bias = {f"{module}.bias": place("bias", is_vector=True)} if name in self.biases else {}
        return {f"{module}.weight": weight, **bias}

    def _experts(self, module: str, prefix: str) -> dict[str, Place]:
        is_gpt_oss, places = self.model_type == "gpt_oss", {}
        for ending, suffix in {"": "weight", "_bias": "bias"}.items() if is_gpt_oss else [("", "weight")]:
            gate, up, both, down = (f"{prefix}ffn_{each}_exps.{suffix}" for each in ("gate", "up", "gate_up", "down"))
            kind: dict[str, Any] = dict(is_vector=bool(ending), is_transposed=is_gpt_oss and not ending)
            places[f"{module}.gate_up_proj{ending}"] = Place((gate, up), (both,), is_paired=is_gpt_oss, **kind)
            places[f"{module}.down_proj{ending}"] = Place((down,), **kind)
        return places


def _like_llama(architecture: str, model_type: str, model_class: str, **options: Any) -> Family:
    defaults: dict[str, Any] = dict(block=_LLAMA, biases=_LLAMA_BIASES, interleaves_heads=True, has_rope_factors=True)
    return Family(architecture, model_type, model_class, **defaults | options)


_GPT2_BLOCK = {
    "ln_1": "attn_norm",
    "attn.c_attn": "attn_qkv",
    "attn.c_proj": "attn_output",
    "ln_2": "ffn_norm",
    "mlp.c_fc": "ffn_up",
    "mlp.c_proj": "ffn_down",
}
_GEMMA_NORMS = {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
_PHI3_BLOCK = {
    "self_attn.qkv_proj": "attn_qkv",
    "self_attn.o_proj": "attn_output",
    "mlp.gate_up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}

FAMILIES = {
    family.model_type: family
    for family in (
        _like_llama("llama", "llama", "LlamaForCausalLM"),
        _like_llama("llama", "mistral", "MistralForCausalLM"),
        _like_llama("llama", "mixtral", "MixtralForCausalLM", block=_SPARSE, experts="mlp.experts"),
        _like_llama("granite", "granite", "GraniteForCausalLM"),
        _like_llama(
            "granitemoe",
            "granitemoe",
            "GraniteMoeForCausalLM",
            block=_NORMS | _ATTENTION | {"block_sparse_moe.router": "ffn_gate_inp"},
            experts="block_sparse_moe.experts",
        ),
        Family("qwen2", "qwen2", "Qwen2ForCausalLM", _LLAMA, (*_QKV, "output")),
        Family("qwen3", "qwen3", "Qwen3ForCausalLM", _LLAMA | _HEAD_NORMS),
        Family(
            "qwen3moe",
            "qwen3_moe",
            "Qwen3MoeForCausalLM",
            _SPARSE | _HEAD_NORMS,
            experts="mlp.experts",
            fixed=_SILU | {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []},
        ),
        Family(
            "olmoe",
            "olmoe",
            "OlmoeForCausalLM",
            _SPARSE | _HEAD_NORMS,
            experts="mlp.experts",
            fixed=_SILU | {"norm_topk_prob": False, "clip_qkv": None},
            needs_head=True,
        ),
        Family("phi3", "phi3", "Phi3ForCausalLM", _NORMS | _PHI3_BLOCK, has_rope_factors=True),
        Family(
            "gemma3",
            "gemma3_text",
            "Gemma3ForCausalLM",
            _LLAMA | _HEAD_NORMS | _GEMMA_NORMS,
            fixed={
                "hidden_activation": "gelu_pytorch_tanh",
                "attn_logit_softcapping": None,
                "use_bidirectional_attention": False,
            },
            window_period=6,
        ),
        Family(
            "gpt-oss",
            "gpt_oss",
            "GptOssForCausalLM",
            _NORMS | _ATTENTION | {"post_attention_layernorm": "post_attention_norm", "mlp.router": "ffn_gate_inp"},
            (*_QKV, "attn_output", "ffn_gate_inp"),
            experts="mlp.experts",
            fixed={"attention_bias": True, "swiglu_alpha": 1.702, "swiglu_limit": 7.0},
            needs_head=True,
            window_period=2,
        ),
        Family(
            "gpt2",
            "gpt2",
            "GPT2LMHeadModel",
            _GPT2_BLOCK,
            (*_GPT2_BLOCK.values(), "output_norm"),
            fixed={
                "activation_function": "gelu_new",
                "scale_attn_weights": True,
                "scale_attn_by_inverse_layer_idx": False,
                "add_cross_attention": False,
            },
            outer={
                "transformer.wte": "token_embd",
                "transformer.wpe": "position_embd",
                "transformer.ln_f": "output_norm",
                "lm_head": "output",
            },
            blocks_at="transformer.h",
        ),
    )
}
"""By transformers' `model_type`."""
