"""Mamba-2's mixer, which Granite 4 and Nemotron-H share."""

import math

from qruntime._checkpoints.gguf.architectures.common import mixed_with
from qruntime._checkpoints.gguf.family import Places
from qruntime._checkpoints.gguf.places import NEGATIVE_EXP, Place
from qruntime._checkpoints.gguf.settings import LINEAR, Needs, Present, Setting


def mamba_settings(has_conv_bias: str) -> tuple[Setting, ...]:
    """It takes the config's name for that flag."""
    return (
        *mixed_with(LINEAR),
        Needs(lambda c: tuple(c.time_step_limit) == (0, math.inf), "a time_step_limit of (0, inf)"),
        Present(has_conv_bias, "ssm_conv1d.bias"),
        Needs(lambda c: getattr(c, has_conv_bias), f"{has_conv_bias}=True"),
    )


def mamba_places(groups: int, kernel: int) -> Places:
    return {
        "A_log": Place("ssm_a", reshaped=(-1, 1), change=NEGATIVE_EXP),
        "D": Place("ssm_d", reshaped=(-1, 1)),
        "dt_bias": "ssm_dt.bias",
        "conv1d": Place("ssm_conv1d", reshaped=(-1, kernel)),
        **dict.fromkeys(("mamba.norm", "mixer.norm"), Place("ssm_norm", reshaped=(groups, -1))),
    }
