"""Let peft save an adapter together with a quantized embedding or output head.

It stores those layers' own weights if they are adapted or resized, and hands them straight to safetensors. So they are
saved as the floats that they stand for.
"""

import functools
from typing import Any

import peft
from peft import peft_model

from qruntime._tensor.qtensor import QTensor, float_values

_original = peft_model.get_peft_model_state_dict


@functools.wraps(_original)
def _state_dict(*arguments: Any, **options: Any) -> dict[str, Any]:
    state = _original(*arguments, **options)
    return {name: float_values(value) if isinstance(value, QTensor) else value for name, value in state.items()}


peft.get_peft_model_state_dict = peft_model.get_peft_model_state_dict = _state_dict  # transformers takes the first.
