"""The float models behind the release's files."""

import transformers as tf
from torch import nn
from transformers.pytorch_utils import Conv1D

import qruntime as qr


def layers():
    """Only other libraries' classes and ours, so that a pickle of it names nothing in the tests."""
    return nn.ModuleDict(
        {
            "plain": nn.Linear(32, 8),
            "calibrated": nn.Linear(32, 8),
            "permuted": nn.Linear(32, 8),
            "low_rank": nn.Linear(32, 8, bias=False),
            "everything": nn.Linear(32, 8),
            "gpt2": Conv1D(8, 32),
            "embedding": nn.Embedding(6, 32),
            "conv": nn.Conv2d(4, 6, 3),
            "low_rank_conv": nn.Conv2d(4, 6, 3, padding=1, padding_mode="reflect"),
            "low_rank_grouped_conv": nn.Conv1d(4, 6, 3, groups=2),
            "low_rank_transposed_conv": nn.ConvTranspose2d(4, 6, 3, stride=2, output_padding=1),
            "experts": qr.nn.Experts(2, 32, 8, bias=True),
        }
    ).eval()


def language_model(name):
    sizes = dict(vocab_size=16, hidden_size=32, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
    sizes |= dict(num_key_value_heads=1, head_dim=8, num_local_experts=3, num_experts_per_tok=2, initializer_range=0.2)
    config = {"mixtral": tf.MixtralConfig, "gpt_oss": tf.GptOssConfig}[name](**sizes)
    return tf.AutoModelForCausalLM.from_config(config).eval()
