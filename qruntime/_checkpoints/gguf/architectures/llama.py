"""Llama, Mistral and Mixtral, which llama.cpp takes for one architecture; Ministral 3; and SmolLM3."""

from dataclasses import replace

from qruntime._checkpoints.gguf.architectures.common import (
    ATTENTION_BIAS,
    DECODER,
    NO_WINDOW,
    QKV,
    WINDOW,
    IgnoredWindow,
    experts,
    has_experts,
    interleaved_heads,
)
from qruntime._checkpoints.gguf.family import Family
from qruntime._checkpoints.gguf.rope import Rope
from qruntime._checkpoints.gguf.settings import Assumed, Config, File, Present, Setting, Written

BIASES = (*QKV, "attn_output", "ffn_gate", "ffn_up", "ffn_down")
# Where only some of a group's layers have a bias, it is added to those.
BIAS_FLAGS = (Present("attention_bias", *ATTENTION_BIAS), Present("mlp_bias", "gate.bias", "up.bias", "down.bias"))
LLAMA = Family("llama", "LlamaForCausalLM", (*DECODER, Rope(has_factors=True), *BIAS_FLAGS), interleaved_heads, BIASES)
_MISTRAL = (*DECODER, Rope(has_factors=True), IgnoredWindow())


class MistralYarn(Rope):
    """Mistral gives YaRN's attention factor as a ratio of two."""

    def read(self, file: File, config: Config) -> None:
        super().read(file, config)
        rope, strength = config.rope_parameters, file.keys.number("rope.scaling.yarn_log_multiplier", 0)
        if strength and rope["rope_type"] == "yarn" and "attention_factor" not in rope:
            rope |= {"mscale": 1.0, "mscale_all_dim": strength}


class Temperature(Setting):
    """Queries grow with the logarithm of their position, in steps of the original context."""

    def read(self, file: File, config: Config) -> None:
        config.rope_parameters |= {
            "llama_4_scaling_beta": file.keys.number("attention.temperature_scale"),
            _ORIGINAL: file.keys.count("rope.scaling.original_context_length", config.max_position_embeddings),
        }

    def write(self, config: Config, out: Written) -> None:
        out.keys["attention.temperature_scale"] = float(config.rope_parameters["llama_4_scaling_beta"])
        out.keys["rope.scaling.original_context_length"] = config.rope_parameters[_ORIGINAL]


_ORIGINAL = "original_max_position_embeddings"
_MISTRAL3 = (*DECODER, MistralYarn(has_factors=True, has_betas=True), IgnoredWindow())
_NO_ROPE = Assumed(no_rope_layers=lambda c: [int(index % 4 != 3) for index in range(c.num_hidden_layers)])

FAMILIES = [
    LLAMA,
    replace(
        LLAMA,
        model_class="MixtralForCausalLM",
        settings=(*_MISTRAL, *experts("num_local_experts")),
        reads=has_experts,
    ),
    replace(
        LLAMA,
        model_class="MistralForCausalLM",
        settings=_MISTRAL,
        other_classes=["Mistral3ForConditionalGeneration"],
        reads=lambda file: file.keys.count(WINDOW, 0, least=0),
        writes=lambda config: config.model_type == "mistral",
    ),
    replace(
        LLAMA,
        architecture="mistral3",
        model_class="Ministral3ForCausalLM",
        settings=(*_MISTRAL3, Temperature()),
        other_classes=["Mistral3ForConditionalGeneration"],
        reads=lambda file: file.keys.number("attention.temperature_scale", 0),
        writes=lambda config: config.model_type == "ministral3",
    ),
    replace(LLAMA, architecture="mistral3", model_class="MistralForCausalLM", settings=_MISTRAL3, is_written=False),
    Family("smollm3", "SmolLM3ForCausalLM", (*DECODER, Rope(), _NO_ROPE, NO_WINDOW), interleaved_heads),
]
