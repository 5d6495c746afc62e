"""`qruntime compare`, and the text files that the command line reads."""

import json
import math
import shutil

import pytest
import tokenizers
import torch
import transformers

from qruntime._accuracy.quality import quality
from qruntime._cli.main import main
from qruntime._conversion.text import text_windows
from tests.accuracy.models import language_model, quantized

WORDS = ["The", "café", *(f"w{index}" for index in range(126))]


@pytest.fixture(scope="module")
def tokenizer():
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "w0"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex("[ \n]"), "removed")
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core)


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tokenizer):
    folder = tmp_path_factory.mktemp("model")
    language_model().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    for name in ("text", "calibration"):
        (folder / f"{name}.txt").write_text(" ".join(WORDS[i] for i in torch.randint(128, (600,))), "utf-8")
    return folder


def test_the_measures():
    window, exact, found = torch.tensor([[0, 1]]), [[0.75, 0.25], [1.0, 0.0]], [[0.25, 0.75], [0.8, 0.2]]
    result = quality([window], [torch.tensor(found).log()], [torch.tensor(exact).log()])
    assert result.kl == pytest.approx((0.5 * math.log(3) + math.log(1.25)) / 2)
    assert result.perplexity == pytest.approx(1 / 0.75) and result.top1 == 0.5


def test_the_figures_are_those_of_quantize_model(folder, tokenizer, tmp_path, capsys):
    texts = ["--text", str(folder / "text.txt"), "--calibration", str(folder / "calibration.txt")]
    schemes = ["--scheme", "w8a16", "--scheme", "uint3-g32", "--override", "layers.1.mlp.down_proj=uint1-g32"]
    assert main(["compare", str(folder), *texts, *schemes, "--plot", str(tmp_path / "kl.png"), "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    wide, narrow = result["results"]
    assert result["tokens"] == 600 and result["float"]["kl"] == 0 < wide["kl"] < narrow["kl"]
    assert narrow["bytes"] < wide["bytes"] < result["float"]["bytes"] and narrow["tokens_per_second"] > 0
    assert wide["worst_layers"][0]["name"] == "model.layers.1.mlp.down_proj.weight"
    assert (tmp_path / "kl.png").read_bytes().startswith(b"\x89PNG")

    calibration, windows = (text_windows(folder / f"{name}.txt", tokenizer, 4) for name in ("calibration", "text"))
    overrides = {"layers.1.mlp.down_proj": "uint1-g32"}
    models = language_model(), quantized(language_model(), "uint3-g32", calibration=calibration, overrides=overrides)[0]
    exact, found = (torch.cat([model(w).logits[0] for w in windows]).log_softmax(-1) for model in models)
    expected = torch.nn.functional.kl_div(found, exact, reduction="batchmean", log_target=True)
    assert narrow["kl"] == pytest.approx(expected.item(), rel=1e-3)


def test_it_needs_no_text(folder, capsys):
    assert main(["compare", str(folder), "--windows", "1", "--no-speed"]) == 0
    text = capsys.readouterr().out
    assert all(part in text for part in ("512 tokens of its own text", "perplexity", "auto", "worst layers"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--scheme int9", "unknown scheme"),
        ("--text {}/missing.txt", "cannot read"),
        ("--calibration {}/model.safetensors", "model.safetensors is not"),
        ("--text {0}/text.txt --calibration {0}/text.txt", "same text"),
        ("--plot kl.doc", "must end in"),
        ("--static-inputs", "need calibration"),
    ],
)
def test_mistakes_get_one_line(folder, flags, message, capsys):
    assert main(["compare", str(folder), *flags.format(folder).split()]) == 1
    error = capsys.readouterr().err
    assert message in error and error.count("\n") == 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_text_as_editors_save_it(tokenizer, tmp_path, encoding, newline):
    (tmp_path / "text").write_bytes(f"The café{newline}w1 w2{newline}w3".encode(encoding))
    assert [window.tolist() for window in text_windows(tmp_path / "text", tokenizer, 9, 3)] == [[[0, 1, 3]], [[4, 5]]]


def test_blank_text_is_refused(tokenizer, tmp_path):
    (tmp_path / "text").write_text(" \n\n")
    with pytest.raises(ValueError, match="is empty"):
        text_windows(tmp_path / "text", tokenizer, 1)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-32", "cp1252"])
def test_text_in_another_encoding_is_refused(tokenizer, tmp_path, encoding):
    (tmp_path / "text").write_text("The café w1", encoding)
    with pytest.raises(ValueError, match="text is not UTF-8"):
        text_windows(tmp_path / "text", tokenizer, 1)


@pytest.mark.parametrize("command", ["compare --text {}/text.txt --no-speed --worst 0", "generate --prompt The"])
def test_json_files_as_editors_save_them(folder, command, tmp_path, capsys):
    def run(model):
        status = main([*command.format(folder).split(), str(model), "--scheme", "int8", "--json"])
        output, error = capsys.readouterr()
        return error if status else {key: json.loads(output).get(key) for key in ("text", "results")}

    copy = shutil.copytree(folder, tmp_path / "copy")
    for file in copy.glob("*.json"):
        file.write_text(file.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    assert run(copy) == run(folder) and isinstance(run(copy), dict)
    for file in (copy / "tokenizer_config.json", copy / "config.json"):
        file.write_text(file.read_text("utf-8-sig"), "utf-16")
        assert f"{file} is not UTF-8" in run(copy)
