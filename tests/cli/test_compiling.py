import pytest
import torch
import transformers

import qruntime as qr
from qruntime._cli.compiling import compiled_decoding
from qruntime._cli.decoding import generate

SIZES = dict(vocab_size=128, hidden_size=64, intermediate_size=64, num_attention_heads=4, num_key_value_heads=2)


@pytest.mark.full
def test_models_compiled_in_turn_decode_as_they_do_eagerly():
    prompt, options = torch.arange(3, 10)[None], dict(eos_token_id=None, pad_token_id=0)
    for layers in (1, 2):  # The second must not be given the graph of the first.
        config = transformers.MixtralConfig(num_hidden_layers=layers, initializer_range=0.2, **SIZES)
        model = transformers.MixtralForCausalLM(config).eval()
        qr.quantize_model(model, "w4a16", method="round")
        expected = generate(model, prompt, 8, **options).tokens
        assert len(set(expected)) > 2
        with compiled_decoding(model) as settings:
            assert generate(model, prompt, 8, **options, **settings).tokens == expected
        assert not any("forward" in vars(module) for module in model.modules())
