"""DeepSeek V3 and the models that have its latent attention and its router: Kimi K2 and GLM-4.7-Flash."""

from qruntime._checkpoints.gguf.architectures.common import (
    BIASED_ROUTER,
    CAUSAL,
    FIRST_DENSE,
    HEADS,
    KV_HEADS,
    MAX_HEAD_SIZE,
    MLP,
    NO_DRAFT_LAYERS,
    RMS_NORM,
    SILU,
    SIZES,
    LeadingDense,
)
from qruntime._checkpoints.gguf.family import Family, Places
from qruntime._checkpoints.gguf.places import Place
from qruntime._checkpoints.gguf.rope import Rope
from qruntime._checkpoints.gguf.settings import Assumed, Config, Count, Derived, File, Setting, Unused, Written

_LOG_MULTIPLIER = "rope.scaling.yarn_log_multiplier"
_GLM_VOCABULARY = 154880


class LatentHeads(Setting):
    """A file describes one KV head as wide as the latent. The keys that end in `_mla` have the model's own sizes."""

    def read(self, file: File, config: Config) -> None:
        keys, suffix = file.keys, "_mla" * ("attention.key_length_mla" in file.keys)  # Older files lack them.
        config.num_key_value_heads, config.v_head_dim = (
            config.num_attention_heads,
            keys.count(f"attention.value_length{suffix}"),
        )
        size = keys.count(key := f"attention.key_length{suffix}")
        if not config.qk_rope_head_dim < size <= MAX_HEAD_SIZE:
            raise keys.error(key, f"is {size}, but must be over rope.dimension_count, and the limit is {MAX_HEAD_SIZE}")
        config.qk_nope_head_dim = size - config.qk_rope_head_dim
        config.q_lora_rank = keys.count("attention.q_lora_rank") if file.has("attn_q_a.weight") else None

    def write(self, config: Config, out: Written) -> None:
        if config.q_lora_rank and config.num_hidden_layers in (26, 27):
            raise ValueError("takes a model of 26 or 27 layers to have no q_lora_rank")
        out.keys |= {
            KV_HEADS: 1,
            "attention.q_lora_rank": config.q_lora_rank or 0,
            "attention.key_length": config.kv_lora_rank + config.qk_rope_head_dim,
            "attention.value_length": config.kv_lora_rank,
            "attention.key_length_mla": config.qk_nope_head_dim + config.qk_rope_head_dim,
            "attention.value_length_mla": config.v_head_dim,
        }


class LatentRope(Rope):
    """YaRN's attention factor goes into the scale of the whole head, and not into its rotated part."""

    def read(self, file: File, config: Config) -> None:
        super().read(file, config)
        strength = round(10 * file.keys.number(_LOG_MULTIPLIER, 0), 6)
        if strength and config.rope_parameters["rope_type"] == "yarn":
            config.rope_parameters |= {"mscale": strength, "mscale_all_dim": strength}

    def write(self, config: Config, out: Written) -> None:
        super().write(config, out)
        rope = config.rope_parameters
        if rope["rope_type"] == "default":
            return
        strength = rope.get("mscale_all_dim")
        if (
            rope["rope_type"] != "yarn"
            or not strength
            or rope.get("mscale") != strength
            or rope.get("attention_factor")
        ):
            raise ValueError("scales rope only by YaRN, with one value for mscale and mscale_all_dim")
        del out.keys["rope.scaling.attn_factor"]
        out.keys[_LOG_MULTIPLIER] = 0.1 * strength


class Scores(Derived):
    """The converter leaves the key out for a config with no `scoring_func`. DeepSeek V2's router has no bias."""

    def read(self, file: File, config: Config) -> None:
        super().read(file, config)
        if file.has("ffn_gate_inp.weight") and not file.has("exp_probs_b.bias"):
            raise file.keys.error(self.key, "must be 2, with a bias for each expert: DeepSeek V2 is not supported")
        is_known = config.vocab_size == _GLM_VOCABULARY and config.num_hidden_layers in (47, 48)
        if file.has("exp_probs_b.bias") and self.key not in file.keys and not is_known:
            file.notes.append(
                f"it has no {self.key}, so llama.cpp scores its experts by softmax, and gives other logits; here they "
                "are scored by sigmoid, as in every model that has such a router"
            )


def _places(config: Config) -> Places:
    heights, whole = (config.qk_nope_head_dim, config.v_head_dim), Place("attn_kv_b")
    return {"kv_b_proj": Place("attn_k_b attn_v_b", heights, latent_heads=config.num_attention_heads, otherwise=whole)}


def _is_glm(file: File) -> bool:
    embedding = file.tensors.get("token_embd.weight")
    return embedding is not None and embedding.value_shape[:1] == (_GLM_VOCABULARY,)


_SETTINGS = (
    *SIZES,
    CAUSAL,
    HEADS,
    RMS_NORM,
    MLP,
    SILU,
    Count("attention.kv_lora_rank", "kv_lora_rank"),
    Count("rope.dimension_count", "qk_rope_head_dim"),
    LatentHeads(),
    LatentRope(head_size=lambda c: c.qk_rope_head_dim),
    Assumed(rope_interleave=True),
    Unused("attention.temperature_scale"),
    Scores("expert_gating_func", 2),
    *BIASED_ROUTER,
)
_DEEPSEEK = (*_SETTINGS, FIRST_DENSE, NO_DRAFT_LAYERS)

FAMILIES = [
    Family(
        "deepseek2", "DeepseekV3ForCausalLM", _DEEPSEEK, _places, other_classes=["Kimi_K25ForConditionalGeneration"]
    ),
    Family("deepseek2", "Glm4MoeLiteForCausalLM", (*_SETTINGS, LeadingDense()), _places, reads=_is_glm),
]
