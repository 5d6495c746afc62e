"""Images and sound, to calibrate or measure a transformers model on."""

import importlib.util
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qruntime._model.hf_libraries import library_of

_IMAGES = (".avif", ".bmp", ".gif", ".jfif", ".jp2", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
_SOUNDS = (".aif", ".aiff", ".au", ".caf", ".flac", ".mp3", ".oga", ".ogg", ".opus", ".wav")
_SUFFIXES = {"pixel_values": _IMAGES, "input_features": _SOUNDS, "input_values": _SOUNDS}
_MAX_SECONDS = 30


def reads_media(model: Any) -> bool:
    return library_of(model) == "transformers" and model.main_input_name in _SUFFIXES


def _in_8_bits(image: Any) -> Any:
    """Pillow clips a grey image of more bits to 255 when it converts one. Floats run to 1, to 255 or beyond."""
    from PIL import Image

    if not image.mode.startswith(("I", "F")):
        return image
    values = np.nan_to_num(np.asarray(image, np.float64), posinf=0, neginf=0)
    whites = {"F": (1, 255, 65535), "I": (255, 65535)}.get(image.mode, (65535,))
    white = next((white for white in whites if values.max() <= white), values.max())
    return Image.fromarray((values.clip(0) * 255 / white).round().astype(np.uint8))


def upright_rgb(image: Any) -> Any:
    from PIL import ImageOps

    return _in_8_bits(ImageOps.exif_transpose(image)).convert("RGB")


def _image(file: Path, processor: Any) -> Any:
    from PIL import Image

    # Whatever its name, a file may be of any of these formats, but not of one such as EPS, which starts a program.
    formats = list({format for suffix, format in Image.registered_extensions().items() if suffix in _IMAGES})
    try:
        with Image.open(file, formats=formats) as image:
            return processor(upright_rgb(image), return_tensors="pt")
    except Image.DecompressionBombError as error:
        raise ValueError(str(error)) from None


def _sound(file: Path, processor: Any) -> Any:
    import soundfile

    try:
        with soundfile.SoundFile(file) as sound:
            rate, values = sound.samplerate, sound.read(_MAX_SECONDS * sound.samplerate, always_2d=True).mean(1)
    except soundfile.LibsndfileError as error:
        raise ValueError(error.error_string) from None
    if len(values) == 0:
        raise ValueError("it is empty")
    count = max(len(values) * processor.sampling_rate // rate, 1)
    values = np.fft.irfft(np.fft.rfft(values), count) * count / len(values)  # At the model's rate.
    return processor(values.astype(np.float32), sampling_rate=processor.sampling_rate, return_tensors="pt")


def media_files(path: Path, model: Any) -> list[Path]:
    """The file itself, or those of a folder that the model can read, by name."""
    suffixes = _SUFFIXES[model.main_input_name]
    if not path.exists():
        raise FileNotFoundError(f"there is no file or folder {path}")
    files = sorted(path.rglob("[!.]*")) if path.is_dir() else [path]
    if not (files := [file for file in files if file.suffix.lower() in suffixes]):
        raise ValueError(f"a {type(model).__name__} reads {', '.join(suffixes)} files, and {path} has none")
    return files


def _in_dtype(inputs: Any, dtype: torch.dtype) -> dict[str, Tensor]:
    return {name: x.to(dtype) if x.is_floating_point() else x for name, x in inputs.items() if isinstance(x, Tensor)}


def media_inputs(files: list[Path], model: Any, processor: Any) -> list[dict[str, Tensor]]:
    """The model's keywords for each file."""
    read, inputs = _image if model.main_input_name == "pixel_values" else _sound, []
    if importlib.util.find_spec(package := "PIL" if read is _image else "soundfile") is None:
        raise ImportError(f'these files need {package}: in the qruntime checkout, run pip install ".[media]"')
    for file in files:
        try:
            inputs.append(_in_dtype(read(file, processor), model.dtype))
        except (EOFError, OSError, ValueError) as error:
            raise ValueError(f"cannot read {file}: {str(error) or 'it ends early'}") from error
    return inputs


def noise_inputs(model: Any, count: int) -> list[dict[str, Tensor]]:
    """Seeded stand-ins for real inputs. Like those, they have most of their energy at low frequencies."""
    config, name = getattr(model.config, "encoder", model.config), model.main_input_name
    if name == "pixel_values":
        size = getattr(config, "image_size", 224)
        shape = (getattr(config, "num_channels", 3), *((size, size) if isinstance(size, int) else size))
    elif name == "input_values":
        shape = (1, 32000)
    elif hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        shape = (config.num_mel_bins, 2 * config.max_source_positions)
    else:
        raise ValueError(f"no inputs can be made up for a {type(model).__name__}; give it some with --inputs")
    white = torch.randn(count, *shape, generator=torch.Generator().manual_seed(0))
    frequency = torch.hypot(torch.fft.fftfreq(shape[-2])[:, None], torch.fft.rfftfreq(shape[-1]))
    noise = torch.fft.irfft2(torch.fft.rfft2(white) / frequency.clamp(min=0.01), shape[-2:])
    return [_in_dtype({name: x if name == "input_values" else x[None]}, model.dtype) for x in noise / noise.std()]
