"""The tokenizer or processor beside a checkpoint's weights."""

import contextlib
import re
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from qruntime._checkpoints.files.text import read_json, read_text
from qruntime._errors import CheckpointError

Files = dict[str, bytes]
"""Contents by path within a folder, with forward slashes."""

FROM_GGUF = "from_gguf"
"""A setting of a tokenizer that was made from a GGUF file, and stays in its config. Chats then follow llama.cpp."""
MORE_TEMPLATES = "additional_chat_templates"
# transformers reads each of these into any tokenizer that it finds beside them.
CONFIG_FILES = re.compile(
    r"(tokenizer(_config)?|special_tokens_map|added_tokens|chat_template)\.json|chat_template\.jinja"
    rf"|{MORE_TEMPLATES}/[^/]+\.jinja"
)
# Each of these is read only by some classes of tokenizer.
_VOCABULARY_FILES = re.compile(
    r"(vocab(-src|-tgt)?|tekken)\.json|vocab\.txt|(tokenizer|spiece|sentencepiece(\.bpe)?|spm(_char)?|tiktoken)\.model"
    r"|(source|target)\.spm|\w+\.tiktoken|prophetnet\.tokenizer"
)
PROCESSOR_FILES = re.compile(r"\w*processor_config\.json")
TOKENIZER_FILES = re.compile(
    rf"{CONFIG_FILES.pattern}|{_VOCABULARY_FILES.pattern}|(merges|dict)\.txt|bpe\.codes"
    rf"|(emoji|normalizer|byte_maps|(entity|target)_vocab|word_(shape|pronunciation))\.json|{PROCESSOR_FILES.pattern}"
)
# These take tokenizer.json as it is.
_GENERIC_CLASSES = ("TokenizersBackend", "PreTrainedTokenizerFast")


def names_in(folder: Path, pattern: re.Pattern[str]) -> list[str]:
    paths = (*folder.iterdir(), *folder.glob(f"{MORE_TEMPLATES}/*"))
    names = (path.relative_to(folder).as_posix() for path in paths if path.is_file())
    return sorted(filter(pattern.fullmatch, names))


def read_files(folder: Path, pattern: re.Pattern[str] = TOKENIZER_FILES) -> Files:
    return {name: (folder / name).read_bytes() for name in names_in(folder, pattern)}


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


def has_tokenizer(folder: Path) -> bool:
    has_config = any((folder / name).is_file() for name in ("tokenizer.json", "tokenizer_config.json"))
    return has_config or bool(names_in(folder, _VOCABULARY_FILES))


@contextlib.contextmanager
def _clean_copy(folder: Path) -> Iterator[Path]:
    """transformers refuses byte-order marks, so it reads copies that have none."""
    with tempfile.TemporaryDirectory() as copies:
        for name in names_in(folder, re.compile(rf"config\.json|{TOKENIZER_FILES.pattern}")):
            file = folder / name
            is_text = file.suffix in (".json", ".txt", ".jinja")
            write_files(Path(copies), {name: read_text(file).encode() if is_text else file.read_bytes()})
        yield Path(copies)


def read_folder_tokenizer(folder: Path) -> Any:
    """No code from the folder runs."""
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    if not has_tokenizer(folder):
        raise CheckpointError(f"{folder} has no tokenizer files; copy them from the original model")
    # For some families AutoTokenizer overrules the class that was saved, and so replaces the way that text is split.
    saved_class = (read_json(folder / "tokenizer_config.json") or {}).get("tokenizer_class")
    is_generic = saved_class in _GENERIC_CLASSES and (folder / "tokenizer.json").exists()
    kind: Any = PreTrainedTokenizerFast if is_generic else AutoTokenizer
    with _clean_copy(folder) as copy:
        try:
            tokenizer = kind.from_pretrained(copy, trust_remote_code=False)
        except ImportError:
            raise
        except Exception as error:  # The tokenizers library raises nothing narrower.
            raise CheckpointError(f"{folder}: its tokenizer cannot be read: {type(error).__name__}: {error}") from error
    tokenizer.name_or_path = str(folder)
    return tokenizer


def load_processor(folder: Path, for_images: bool) -> Any:
    """What turns images or sound into a model's inputs."""
    import transformers

    if not any(folder.glob("*processor_config.json")):
        raise FileNotFoundError(f"{folder} has no preprocessor_config.json; copy it from the original model")
    kind: Any = transformers.AutoImageProcessor if for_images else transformers.AutoFeatureExtractor
    with _clean_copy(folder) as copy:
        return kind.from_pretrained(copy, trust_remote_code=False)


def load_chat_processor(folder: Path) -> Any:
    """What turns a prompt and its images into a vision-language model's inputs."""
    from transformers import AutoProcessor

    if not any(folder.glob("*processor_config.json")):
        raise CheckpointError("the model has no preprocessor_config.json, and so cannot read images")
    with _clean_copy(folder) as copy:
        return AutoProcessor.from_pretrained(copy, trust_remote_code=False)
