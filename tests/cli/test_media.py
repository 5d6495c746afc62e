"""Images and sound, as people save them, give the clean file's inputs."""

import types

import numpy as np
import pytest
import soundfile
import torch
from PIL import Image

from qruntime._checkpoints.tokenizers import load_processor
from qruntime._conversion.media import media_files, media_inputs

GREY = np.random.default_rng(0).integers(0, 256, (8, 8))
TONE = np.sin(np.arange(9600) * 2 * np.pi * 440 / 48000) / 2


def read(file, input_name):
    def processor(data, **options):
        return {input_name: torch.tensor(np.array(data)).float()}

    processor.sampling_rate = 16000
    model = types.SimpleNamespace(main_input_name=input_name, dtype=torch.float32)
    return media_inputs(media_files(file, model), model, processor)[0][input_name]


@pytest.mark.parametrize(
    ("name", "pixels"),
    [
        ("a.png", (GREY * 257).astype(np.uint16)),
        ("a.TIF", (GREY * 257).astype(">u2")),
        ("a.pgm", (GREY * 257).astype(np.uint16)),
        ("a.tiff", (GREY / 255).astype(np.float32)),
        ("a.tiff", GREY.astype(np.int32)),
        ("a.gif", GREY.astype(np.uint8)),
        ("a.png", np.stack([GREY, np.full_like(GREY, 255)], -1).astype(np.uint8)),
    ],
    ids=range(7),
)
def test_an_image_of_any_depth(name, pixels, tmp_path):
    Image.fromarray(pixels).save(tmp_path / name)
    assert torch.equal(read(tmp_path, "pixel_values"), torch.tensor(GREY).float()[..., None].expand(8, 8, 3))


@pytest.mark.parametrize(
    ("name", "subtype", "format", "tolerance"),
    [
        ("a.wav", "PCM_16", "WAVEX", 1e-4),
        ("a.WAV", "PCM_24", "WAV", 1e-4),
        ("a.wav", "FLOAT", "WAV", 1e-4),
        ("a.wav", "PCM_U8", "WAV", 1e-2),
        ("a.flac", "PCM_24", "FLAC", 1e-4),
        ("a.aiff", "PCM_16", "AIFF", 1e-4),
        ("a.ogg", "VORBIS", "OGG", 0.1),
    ],
)
def test_a_sound_of_any_depth(name, subtype, format, tolerance, tmp_path):
    soundfile.write(tmp_path / name, np.stack([TONE, TONE], 1), 48000, subtype, format=format)
    torch.testing.assert_close(read(tmp_path, "input_values"), torch.tensor(TONE[::3]).float(), atol=tolerance, rtol=0)


@pytest.mark.parametrize(("name", "input_name"), [("a.wav", "input_values"), ("a.png", "pixel_values")])
def test_a_damaged_file_is_named(name, input_name, tmp_path):
    (tmp_path / name).write_text("%!PS-Adobe-3.0 EPSF-3.0")
    with pytest.raises(ValueError, match=f"cannot read .*{name}"):
        read(tmp_path, input_name)


def test_a_processors_config_may_have_a_byte_order_mark(tmp_path):
    config = '{"feature_extractor_type": "Wav2Vec2FeatureExtractor", "sampling_rate": 8000}'
    (tmp_path / "preprocessor_config.json").write_text(config, encoding="utf-8-sig")
    assert load_processor(tmp_path, for_images=False).sampling_rate == 8000
