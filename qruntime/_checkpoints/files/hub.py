"""Fetch a repository's files from the Hugging Face hub, or from a mirror of it."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from qruntime._errors import CheckpointError

# What is asked for beside the weights, where the files cannot be listed.
SMALL_FILES = """
    config.json generation_config.json tokenizer.json tokenizer_config.json special_tokens_map.json added_tokens.json
    vocab.json vocab.txt merges.txt tokenizer.model spiece.model sentencepiece.bpe.model chat_template.jinja
    preprocessor_config.json quantization_config.json quantize_config.json quant_config.json hf_quant_config.json
    quanto_qmap.json quantization_map.json chat_template.json processor_config.json normalizer.json
""".split()  # noqa: SIM905

Fetch = Callable[[str], Path | None]
"""The local copy of one file; None if the repository lacks it."""


def _is_not_found(error: BaseException) -> bool:
    """A mirror's 404 may lack the hub's error code. huggingface_hub then makes it the cause of another error."""
    responses = (getattr(raised, "response", None) for raised in (error, error.__cause__))
    return any(getattr(response, "status_code", None) == 404 for response in responses)


def _by_name(repository: str, names: Callable[[Fetch], Iterable[str]], at: dict[str, Any]) -> Path | None:
    from huggingface_hub import hf_hub_download

    def fetch(name: str) -> Path | None:
        try:
            return Path(hf_hub_download(repository, name, **at))
        except Exception as error:
            if _is_not_found(error):
                return None
            raise

    folders = [file.parents[name.count("/")] for name in names(fetch) if (file := fetch(name))]
    return folders[0] if folders else None


def cached_snapshots(repository: str) -> list[Path]:
    """The folder of each revision in the local cache. Its name is the commit."""
    from huggingface_hub import constants

    return sorted(Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}").glob("snapshots/*"))


def download(
    repository: str,
    asked_for: str,
    patterns: list[str],
    names: Callable[[Fetch], Iterable[str]],
    ignored: list[str] | None = None,
    revision: str | None = None,
) -> Path:
    """The local folder of a repository, with the files that match.

    Some mirrors serve files but no list of them. Those are asked for each of `names`, as transformers asks.
    """
    try:
        from huggingface_hub import snapshot_download
    except ImportError:
        raise CheckpointError(f"{asked_for}: no such file or folder, and a hub id needs huggingface_hub") from None
    at: dict[str, Any] = {} if revision is None else {"revision": revision}
    try:
        try:
            return Path(snapshot_download(repository, allow_patterns=patterns, ignore_patterns=ignored, **at))
        except FileNotFoundError as error:
            if _is_not_found(error) and (folder := _by_name(repository, names, at)):
                return folder
            raise
    except Exception as error:
        cause = " ".join(str(error).split()) or type(error).__name__
        raise CheckpointError(f"{asked_for}: no such file or folder, and the hub answered: {cause}") from error
