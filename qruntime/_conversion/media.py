"""Images and sound, to calibrate or measure a transformers model on."""

import wave
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qruntime._model.hosts import host_of

_IMAGES = (".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")
_SUFFIXES = {"pixel_values": _IMAGES, "input_features": (".wav",), "input_values": (".wav",)}
_MAX_SECONDS = 30


def reads_media(model: Any) -> bool:
    return host_of(model) == "transformers" and model.main_input_name in _SUFFIXES


def _image(file: Path, processor: Any) -> Any:
    from PIL import Image, ImageOps

    with Image.open(file) as image:
        return processor(ImageOps.exif_transpose(image).convert("RGB"), return_tensors="pt")


def _sound(file: Path, processor: Any) -> Any:
    with wave.open(str(file)) as sound:
        if sound.getsampwidth() != 2:
            raise ValueError(f"it has {8 * sound.getsampwidth()} bits a sample, and only 16 are supported")
        rate, frames = sound.getframerate(), sound.readframes(_MAX_SECONDS * sound.getframerate())
        values = np.frombuffer(frames, "<i2").reshape(-1, sound.getnchannels()).mean(1) / 2**15
    if len(values) == 0:
        raise ValueError("it is empty")
    count = len(values) * processor.sampling_rate // rate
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
    for file in files:
        try:
            inputs.append(_in_dtype(read(file, processor), model.dtype))
        except (EOFError, OSError, ValueError, wave.Error) as error:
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
