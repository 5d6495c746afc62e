"""GPT-2, whose matrices are transposed in the model."""

from qruntime._checkpoints.gguf.architectures.common import CAUSAL, HEADS, SIZES
from qruntime._checkpoints.gguf.family import Family
from qruntime._checkpoints.gguf.places import Place
from qruntime._checkpoints.gguf.settings import Assumed, Config, Count, Number, Written


class Gpt2Width(Count):
    def write(self, config: Config, out: Written) -> None:
        out.keys[self.key] = config.n_inner or 4 * config.hidden_size


_SETTINGS = (
    *SIZES,
    CAUSAL,
    HEADS,
    Gpt2Width("feed_forward_length", "n_inner"),
    Number("attention.layer_norm_epsilon", "layer_norm_epsilon"),
    Assumed(activation_function="gelu_new", add_cross_attention=False),
    Assumed(scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False),
)
_PLACES = dict.fromkeys(("c_attn", "c_proj", "c_fc"), Place(is_transposed=True))
_BIASES = ("attn_norm", "attn_qkv", "attn_output", "ffn_norm", "ffn_up", "ffn_down", "output_norm")

FAMILIES = [Family("gpt2", "GPT2LMHeadModel", _SETTINGS, _PLACES, _BIASES, base_model="transformer.")]
