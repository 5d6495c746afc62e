"""Calibration fits the model, and no flag is ignored."""

import pytest
import tokenizers
import transformers as tf

import qruntime as qr
from qruntime._cli.main import main
from tests.checkpoints.helpers import float_model, quantized_model

BERT = dict(vocab_size=96, hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32)
MODELS = {
    "gpt2": lambda: float_model("gpt2")[0],
    "mpt": lambda: tf.MptForCausalLM(tf.MptConfig(vocab_size=96, d_model=32, n_heads=2, n_layers=1, max_seq_len=48)),
    "roberta": lambda: tf.RobertaModel(tf.RobertaConfig(**BERT, max_position_embeddings=50)),
    "t5": lambda: tf.T5Model(tf.T5Config(vocab_size=96, d_model=32, d_kv=8, d_ff=32, num_layers=1, num_heads=2)),
    "dit": lambda: float_model("dit")[0],
    "quantized": lambda: quantized_model("gpt2")[0],
}


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text").write_text(" ".join(f"w{3 + index % 93}" for index in range(200)))
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{index}": index for index in range(96)}, "w3"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()

    def run(line):
        name = line.split()[1]
        qr.save(MODELS[name](), name)
        tf.PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(name)
        return main(line.split())

    return run


@pytest.mark.parametrize(
    "line",
    [
        *(f"quantize {name} --scheme w4a8 -o out" for name in ("gpt2", "mpt", "roberta", "t5")),
        f"quantize gpt2 --scheme w4a8 -o out --calibration-windows {10**20}",
        "quantize gpt2 --scheme w8a8 -o out --method round --static-inputs",
        "generate gpt2 --max-new-tokens 1",
        "compare gpt2 --scheme w4a8 --windows 1 --worst 0 --no-speed",
    ],
)
def test_a_text_longer_than_the_context(line, run):
    assert run(f"{line} --calibration text") == 0


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("generate quantized --input-format int8 --calibration text", "leave out --calibration, --input-format"),
        ("generate quantized --scheme w4a8 --embeddings", "leave out --scheme, --embeddings"),
        ("quantize quantized -o out --override *=int8", "leave out --override"),
        ("generate gpt2 --calibration-windows 4", "needs --calibration"),
        ("compare gpt2 --calibration-windows 4", "needs --calibration"),
        ("quantize gpt2 -o out --scheme w4a8 --method round --calibration text", "makes no use of --calibration"),
        ("quantize dit -o out --scheme w4a8 --calibration text", "does not read"),
        ("quantize gpt2 -o out --scheme w8a16 --bits-per-weight 2", "error: --bits-per-weight 2.0 is less"),
    ],
)
def test_flags_that_do_not_apply(line, cause, run, capsys):
    assert run(line) == 1
    assert cause in capsys.readouterr().err
