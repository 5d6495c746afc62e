"""`qruntime compare` and `--calibration` for encoders, and for models of images and speech."""

import json
import wave

import pytest
import torch
import transformers
from PIL import Image

from qruntime._cli.main import main
from qruntime._conversion.media import media_files, media_inputs
from tests.accuracy.models import whisper


def write_sound(file, rate, seconds=0.3, width=2):
    with wave.open(str(file), "wb") as sound:
        sound.setparams((1, width, rate, 0, "NONE", ""))
        tone = torch.sin(torch.arange(int(rate * seconds)) * (2 * torch.pi * 440 / rate))
        sound.writeframes((tone * 9000).short().numpy().tobytes())


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.BertModel(transformers.BertConfig(vocab_size=99, **sizes)).save_pretrained(root / "bert")
    config = transformers.ResNetConfig(embedding_size=32, hidden_sizes=[128], depths=[1], num_labels=10)
    transformers.ResNetForImageClassification(config).save_pretrained(root / "resnet")
    settings = {"image_processor_type": "ConvNextImageProcessor", "size": {"shortest_edge": 32}}
    (root / "resnet/preprocessor_config.json").write_text(json.dumps(settings))
    whisper().save_pretrained(root / "whisper")
    transformers.WhisperFeatureExtractor(16, 6400, 100, 1, 200).save_pretrained(root / "whisper")
    for index, name in enumerate(("first", "second")):
        (root / name).mkdir()
        for number in range(2):
            Image.fromarray(torch.randint(256, (40, 50, 3)).byte().numpy()).save(root / name / f"{number}.png")
            write_sound(root / name / f"{number}.wav", 8000, 0.2 + 0.2 * index + 0.1 * number)
    return root


@pytest.mark.parametrize(
    ("name", "flags", "source"),
    [
        ("bert", "", "random tokens"),
        ("resnet", "", "noise"),
        ("resnet", "--inputs {0}/first --calibration {0}/second", "first"),
        ("whisper", "", "noise"),
        ("whisper", "--inputs {0}/first --calibration {0}/second", "first"),
    ],
)
def test_compare(root, name, flags, source, capsys):
    command = ["compare", str(root / name), "--windows", "1", *flags.format(root).split()]
    assert main([*command, "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    wide, narrow = result["results"]
    assert result["float"]["error"] == 0 < wide["error"] < narrow["error"] < 0.3 and source in result["source"]
    assert (wide["top1"] is None) == (name == "bert") and narrow["worst_layers"] and wide["inputs_per_second"] > 0
    assert main([*command, "--scheme", "w8a8", "--no-speed"]) == 0
    assert f"{wide['error']:.1%}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("resnet --text {0}/bert/config.json", "reads no text"),
        ("bert --inputs {0}/first", "reads text"),
        ("resnet --inputs {0}/bert", "has none"),
        ("resnet --inputs {0}/missing", "no file or folder"),
        ("resnet --inputs {0}/first --calibration {0}/first", "same text or files"),
        ("whisper --calibration self", "causal language models"),
    ],
)
def test_mistakes_get_one_line(root, command, message, capsys):
    name, *flags = command.format(root).split()
    assert main(["compare", str(root / name), *flags]) == 1
    error = capsys.readouterr().err
    assert message in error and error.count("\n") == 1


def test_sound_is_brought_to_the_models_rate(tmp_path):
    model, processor = whisper(), transformers.WhisperFeatureExtractor(16, 6400, 100, 1, 200)
    for rate in (6400, 44100):
        write_sound(tmp_path / f"{rate}.wav", rate, 1)
    first, second = (each["input_features"] for each in media_inputs(media_files(tmp_path, model), model, processor))
    torch.testing.assert_close(first, second, atol=0.02, rtol=0)
