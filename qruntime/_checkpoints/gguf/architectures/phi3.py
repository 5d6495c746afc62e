"""Phi-3 and Phi-4."""

from qruntime._checkpoints.gguf.architectures.common import DECODER, HEADS_FILL_WIDTH, IgnoredWindow
from qruntime._checkpoints.gguf.family import Family
from qruntime._checkpoints.gguf.rope import Rope
from qruntime._checkpoints.gguf.settings import Implied

_ORIGINAL = "original_max_position_embeddings"
_SETTINGS = (
    *DECODER,
    HEADS_FILL_WIDTH,
    IgnoredWindow(),
    Rope(is_partial=True, has_factors=True),
    Implied(**{_ORIGINAL: lambda c: c.rope_parameters.get(_ORIGINAL, c.max_position_embeddings)}),
)

FAMILIES = [Family("phi3", "Phi3ForCausalLM", _SETTINGS)]
