"""Qwen2 and Qwen3, dense or with experts, and the language models of Qwen2.5-VL and Qwen3-VL."""

from dataclasses import replace

from qruntime._checkpoints.gguf.architectures.common import (
    DECODER,
    EXPERT_WIDTH,
    HEADS_FILL_WIDTH,
    NO_WINDOW,
    QKV,
    experts,
)
from qruntime._checkpoints.gguf.architectures.embedding import Pooling, is_pooled
from qruntime._checkpoints.gguf.family import Family, Places
from qruntime._checkpoints.gguf.places import Place
from qruntime._checkpoints.gguf.rope import KeptSections, Rope
from qruntime._checkpoints.gguf.settings import Assumed, Config, Count, File, Present, Setting, Spare, Written

SHARED_EXPERT = Count("expert_shared_feed_forward_length", "shared_expert_intermediate_size")
SHARED_EXPERT_GATE: Places = {"shared_expert_gate": Place(reshaped=(-1,))}
ALL_SPARSE = Assumed(decoder_sparse_step=1, mlp_only_layers=[])


class Deepstack(Setting):
    """How many layers are given features of an image. llama.cpp needs it to work with the model's projector."""

    def read(self, file: File, config: Config) -> None:
        config.num_deepstack_layers = file.keys.count("n_deepstack_layers", 0, least=0)

    def write(self, config: Config, out: Written) -> None:
        vision = getattr(out.model.config, "vision_config", None)
        count = len(vision.deepstack_visual_indexes) if vision else getattr(config, "num_deepstack_layers", 0)
        out.keys["n_deepstack_layers"] = count


def _seeing(text: Family, architecture: str, whole_class: str, *settings: Setting) -> Family:
    """transformers has no class for these language models alone. On text, they equal those that they grew from."""
    return replace(
        text,
        architecture=architecture,
        settings=(*text.settings, *settings),
        other_classes=[whole_class],
        writes=lambda config: "_vl" in config.model_type or hasattr(config, "mrope_section"),
    )


def _experts(count: str) -> tuple[Setting, ...]:
    width = replace(EXPERT_WIDTH, default=lambda c: c.intermediate_size // c.num_experts_per_tok)
    return *experts(count), width, ALL_SPARSE


_QWEN = (*DECODER, Rope(), NO_WINDOW)
_QWEN2 = Family("qwen2", "Qwen2ForCausalLM", (*_QWEN, HEADS_FILL_WIDTH), biases=(*QKV, "output"))
_QWEN3 = Family("qwen3", "Qwen3ForCausalLM", _QWEN)
_QWEN3_MOE = Family(
    "qwen3moe", "Qwen3MoeForCausalLM", (*_QWEN, *_experts("num_local_experts"), Assumed(norm_topk_prob=True))
)
_QWEN2_MOE = (
    *_QWEN2.settings,
    *_experts("num_experts"),
    replace(SHARED_EXPERT, default=lambda c: c.intermediate_size),
    Assumed(norm_topk_prob=False),
    Present("qkv_bias", ".bias"),
)

FAMILIES = [
    _QWEN2,
    _QWEN3,
    _QWEN3_MOE,
    Family("qwen2moe", "Qwen2MoeForCausalLM", _QWEN2_MOE, SHARED_EXPERT_GATE, QKV, needs_head=True),
    _seeing(_QWEN2, "qwen2vl", "Qwen2_5_VLForConditionalGeneration", KeptSections(16, 24, 24)),
    _seeing(_QWEN3, "qwen3vl", "Qwen3VLForConditionalGeneration", KeptSections(24, 20, 20), Deepstack()),
    _seeing(_QWEN3_MOE, "qwen3vlmoe", "Qwen3VLMoeForConditionalGeneration", KeptSections(24, 20, 20), Deepstack()),
    Family("qwen3", "Qwen3Model", (*_QWEN, Pooling(), Spare("output.weight")), reads=is_pooled),
]
