"""The encoder of T5, which is only ever loaded into the text encoder of a diffusion model."""

from qruntime._checkpoints.files.entries import Entry
from qruntime._checkpoints.gguf.entries import Tensors
from qruntime._checkpoints.gguf.places import Place
from qruntime._checkpoints.gguf.settings import File

_BLOCK = {
    **{f"0.SelfAttention.{name}": f"attn_{name}" for name in "qkvo"},
    "0.SelfAttention.relative_attention_bias": "attn_rel_b",
    "0.layer_norm": "attn_norm",
    "1.DenseReluDense.wo": "ffn_down",
    "1.layer_norm": "ffn_norm",
}


def t5_encoder_entries(file: File) -> list[Entry]:
    inner = {"wi_0": "ffn_gate", "wi_1": "ffn_up"} if file.has("ffn_gate.weight") else {"wi": "ffn_up"}
    block = _BLOCK | {f"1.DenseReluDense.{module}": name for module, name in inner.items()}
    names = {"shared": "token_embd", "encoder.final_layer_norm": "enc.output_norm"}
    for index in range(sum(name.endswith(".attn_q.weight") for name in file.tensors)):
        names |= {f"encoder.block.{index}.layer.{module}": f"enc.blk.{index}.{name}" for module, name in block.items()}
    places = {f"{layer}.weight": Place(f"{name}.weight", is_vector="norm" in name) for layer, name in names.items()}
    return Tensors(file, places, {}).entries()
