"""Made-up inputs for a transformers model, for when the user gives no calibration data."""

import inspect
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qruntime._checkpoints.files.source import is_hub_id
from qruntime._checkpoints.opening import open_tokenizer
from qruntime._checkpoints.origin import local_origin, origin_of
from qruntime._conversion.failures import ModelError, model_code
from qruntime._conversion.media import noise_inputs, reads_media
from qruntime._conversion.samples import Call, can_probe, probe_samples, random_tokens, token_call, vocabulary_size
from qruntime._conversion.stages import device_of
from qruntime._errors import CheckpointError
from qruntime._model.hf_libraries import context_length, is_causal_language_model, library_of

_PASSAGES, _LENGTH = 8, 40
# Errors in queries and keys show only in a longer context, so a causal model reads several passages in a row.
_CAUSAL_SEQUENCES, _CAUSAL_LENGTH = 2, 192
_HELD_OUT_LENGTH = 64
_RANDOM_TOKENS = 768
_DECODER_LENGTH = 16
_IMAGE_PATCHES = 4  # Along each side, after any pooling, for a vision tower that takes images of any size.
WITH_IMAGE = " with a made-up image"


class Probe(NamedTuple):
    samples: list[Call]
    description: str


def _tokenizer_file(model: Any) -> Path | None:
    """A tokenizer.json, or the GGUF file that the model came from."""
    if is_hub_id(name := str(model.name_or_path)) and local_origin(model) is None:
        from huggingface_hub import try_to_load_from_cache

        if isinstance(cached := try_to_load_from_cache(name, "tokenizer.json"), str):
            return Path(cached)
    try:
        origin = origin_of(model)
    except (CheckpointError, FileNotFoundError):
        return None
    return file if origin and (file := origin if origin.is_file() else origin / "tokenizer.json").is_file() else None


def _text_tokens(model: Any, passages: slice, count: int, length: int, vocabulary: int) -> Tensor | None:
    """The built-in passages, joined into sequences and cut to `[count, length]`. None if no tokenizer fits."""
    from tokenizers import Tokenizer

    if (file := _tokenizer_file(model)) is None:
        return None
    texts = resources.files(__package__).joinpath("probe_text.txt").read_text("utf-8").split("\n\n")[passages]
    each = len(texts) // count
    texts = ["\n\n".join(texts[start : start + each]) for start in range(0, len(texts), each)]
    try:
        tokenizer = Tokenizer.from_file(str(file)) if file.suffix == ".json" else open_tokenizer(file).backend_tokenizer
        tokenizer.no_padding()
        tokenizer.enable_truncation(length)
        rows = [tokenizer.encode(text).ids for text in texts]
    except Exception:  # The library raises nothing narrower for a file or a text that it cannot take.
        return None
    rows = [row for row in rows if len(row) == max(map(len, rows)) > length // 2]
    fits = rows and max(map(max, rows)) < vocabulary
    return torch.tensor(rows, device="cpu") if fits else None


def _token_probe(model: Any, held_out: bool) -> Probe:
    guiding = (_CAUSAL_SEQUENCES, _CAUSAL_LENGTH) if is_causal_language_model(model) else (_PASSAGES, _LENGTH)
    count, length = (1, _HELD_OUT_LENGTH) if held_out else guiding
    with model_code():  # Not every model has a table of tokens to ask.
        vocabulary, context = vocabulary_size(model), context_length(model)
    length = min(length, max(context - 2, 1)) if context else length  # RoBERTa's positions start at 2.
    ids = _text_tokens(model, slice(-1, None) if held_out else slice(_PASSAGES), count, length, vocabulary)
    if ids is not None:
        return Probe([token_call(model, ids)], "a built-in text")
    ids = random_tokens(model, count, length, torch.Generator().manual_seed(int(held_out)))
    return Probe([token_call(model, ids)], "random tokens")


def _media_probe(model: Any, held_out: bool) -> Probe | None:
    try:
        inputs = noise_inputs(model, 2)[held_out]
    except ValueError:  # The config does not give their shape.
        return None
    if "decoder_input_ids" in inspect.signature(model.forward).parameters:
        inputs["decoder_input_ids"] = ids = torch.arange(_DECODER_LENGTH, device="cpu")[None]
        ids[:, 0] = getattr(model.config, "decoder_start_token_id", None) or 0
    return Probe([Call((), inputs)], "noise")


def made_up_inputs(model: Any, held_out: bool = False) -> Probe | None:
    """None if the model's kind of input is unknown. `held_out` inputs are not those that guide a conversion."""
    if library_of(model) != "transformers":
        return None
    if not can_probe(model):
        return _media_probe(model, held_out) if reads_media(model) else None
    probe = _token_probe(model, held_out)
    if sees_images(model) and hasattr(model, "get_text_features") and not model.can_generate():  # It needs both.
        return Probe([with_image(model, probe.samples[0])], probe.description + WITH_IMAGE)
    return probe


def random_token_samples(model: Any) -> list[Call]:
    """For the inputs' mean squares, which real text tells no better."""
    with model_code():
        return probe_samples(model, _RANDOM_TOKENS)


def sees_images(model: Any) -> bool:
    """Whether it is a vision-language model, which reads tokens and may be given an image beside them."""
    return can_probe(model) and hasattr(model, "get_image_features") and hasattr(model.config, "vision_config")


def _image_inputs(model: Any) -> dict[str, Tensor]:
    """Noise in the form that the model's image processor gives, which its forward's arguments tell."""
    config, takes = model.config.vision_config, inspect.signature(model.forward).parameters
    patch, channels = getattr(config, "patch_size", 16), getattr(config, "num_channels", 3)

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu").to(model.dtype)

    if "image_grid_thw" in takes:  # Qwen-VL and GLM-V take rows of flattened patches.
        side = _IMAGE_PATCHES * getattr(config, "spatial_merge_size", 1)
        width = channels * getattr(config, "temporal_patch_size", 1) * patch**2
        return {"pixel_values": noise(side**2, width), "image_grid_thw": torch.tensor([[1, side, side]])}
    if "image_position_ids" in takes:  # Gemma 4 takes them with their coordinates.
        side = _IMAGE_PATCHES * getattr(config, "pooling_kernel_size", 1)
        positions = torch.cartesian_prod(torch.arange(side), torch.arange(side)).flip(1)
        return {"pixel_values": noise(1, side**2, channels * patch**2), "image_position_ids": positions[None]}
    if getattr(config, "model_type", "") == "pixtral":
        size = _IMAGE_PATCHES * getattr(model.config, "spatial_merge_size", 1) * patch
        return {"pixel_values": noise(1, channels, size, size), "image_sizes": torch.tensor([[size, size]])}
    size = getattr(config, "image_size", 224)
    pixels = noise(1, channels, *((size, size) if isinstance(size, int) else size))
    return {"pixel_values": pixels[None] if "pixel_attention_mask" in takes else pixels}


def with_image(model: Any, text: Call) -> Call:
    """The sample with a made-up image before its text. This runs the vision tower, to learn how many tokens that is."""
    inputs = {name: x.to(device_of(model)) for name, x in _image_inputs(model).items()}
    if (image_token := getattr(model.config, "image_token_id", None)) is None:  # Such as CLIP, which takes both apart.
        return Call((), text.kwargs | inputs)
    with model_code():
        features = model.get_image_features(**inputs)
        features = getattr(features, "pooler_output", features)
        features = features if isinstance(features, Tensor) else torch.cat(list(features))
    if not features.numel():
        raise ModelError("the vision tower gave no features")
    ids = text.kwargs["input_ids"][:1]
    placeholders = ids.new_full((1, features.shape[:-1].numel()), image_token)
    ids = torch.cat([placeholders, ids.masked_fill(ids == image_token, int(image_token == 0))], 1)
    takes = inspect.signature(model.forward).parameters
    marks = {name: (ids == image_token).long() for name in ("mm_token_type_ids", "token_type_ids") if name in takes}
    return Call((), token_call(model, ids).kwargs | marks | inputs)
