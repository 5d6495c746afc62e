"""Nemotron-H and Nemotron 3. A layer is one of Mamba-2, attention, an MLP or experts."""

from dataclasses import dataclass, replace

import numpy as np

from qruntime._checkpoints.gguf.architectures.common import (
    BIASED_ROUTER,
    CAUSAL,
    HEADS,
    RMS_NORM,
    SIZES,
    HeadSize,
    Hybrid,
)
from qruntime._checkpoints.gguf.architectures.mamba import mamba_places, mamba_settings
from qruntime._checkpoints.gguf.family import Family
from qruntime._checkpoints.gguf.settings import (
    LINEAR,
    Assumed,
    Config,
    Count,
    File,
    Number,
    Present,
    Setting,
    Valid,
    Written,
    only_one,
    per_layer,
)


@dataclass
class LayerTypes(Setting):
    """A layer with no KV heads is Mamba-2 if its MLP has no width either."""

    feed_forward: str
    width: str

    def read(self, file: File, config: Config) -> None:
        Hybrid(LINEAR).read(file, config)
        widths, types = per_layer(file, "feed_forward_length", config), config.layer_types
        del config.layer_types
        config.layers_block_type = [
            self.feed_forward if width else each for each, width in zip(types, widths, strict=True)
        ]
        setattr(config, self.width, only_one(file, "feed_forward_length", widths, 1))

    def write(self, config: Config, out: Written) -> None:
        if {"mlp", "moe"} <= set(config.layer_types):
            raise ValueError("needs either mlp or moe in layers_block_type, and not both")
        Hybrid(LINEAR).write(config, out)
        width = getattr(config, self.width)
        out.keys["feed_forward_length"] = np.array(
            [width * (each == self.feed_forward) for each in config.layer_types], np.int32
        )


class InnerSize(Setting):
    def read(self, file: File, config: Config) -> None:
        config.mamba_head_dim = file.keys.count("ssm.inner_size") // config.mamba_num_heads

    def write(self, config: Config, out: Written) -> None:
        out.keys["ssm.inner_size"] = config.mamba_num_heads * config.mamba_head_dim


class Epsilon(Number):
    """Older files have only one of the two keys."""

    def read(self, file: File, config: Config) -> None:
        config.layer_norm_epsilon = file.keys.number(RMS_NORM.key if RMS_NORM.key in file.keys else self.key)

    def write(self, config: Config, out: Written) -> None:
        out.keys[self.key] = out.keys[RMS_NORM.key] = float(config.layer_norm_epsilon)


_SETTINGS = (
    *SIZES,
    CAUSAL,
    HEADS,
    HeadSize(),
    Epsilon("attention.layer_norm_epsilon", "layer_norm_epsilon"),
    Count("ssm.conv_kernel", "conv_kernel"),
    Count("ssm.state_size", "ssm_state_size"),
    Count("ssm.group_count", "n_groups"),
    Count("ssm.time_step_rank", "mamba_num_heads"),
    Valid("ssm.group_count", lambda c: c.mamba_num_heads % c.n_groups == 0, "must divide the heads"),
    InnerSize(),
    *mamba_settings("use_conv_bias"),
    Assumed(mlp_hidden_act="relu2", mamba_hidden_act="silu"),
    Present("mlp_bias", "ffn_up.bias"),
)
_SPARSE = (
    *_SETTINGS,
    LayerTypes("moe", "moe_intermediate_size"),
    *BIASED_ROUTER,
    Count("expert_shared_feed_forward_length", "moe_shared_expert_intermediate_size"),
    Count("moe_latent_size", "moe_latent_size", None),
)
_DENSE = Family(
    "nemotron_h",
    "NemotronHForCausalLM",
    (*_SETTINGS, LayerTypes("mlp", "intermediate_size")),
    lambda config: mamba_places(config.n_groups, config.conv_kernel),
    ("ssm_conv1d", "ffn_up", "ffn_down"),
    base_model="backbone.",
)

FAMILIES = [
    _DENSE,
    replace(_DENSE, architecture="nemotron_h_moe", settings=_SPARSE, writes=lambda config: "moe" in config.layer_types),
]
