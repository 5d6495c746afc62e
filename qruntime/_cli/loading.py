"""From the flags of `generate`, `chat` and `serve` to a model that is loaded, and to its engine."""

import argparse
import shlex
import sys
import time
from typing import Any

import torch

from qruntime._cli import common
from qruntime._cli.conversion_flags import conversion_options, given_flags, refuse_conversion_flags
from qruntime._cli.generation_flags import sampling_settings
from qruntime._cli.terminal import notice, status
from qruntime._engine.draft_models import DraftModel
from qruntime._engine.engine import Engine
from qruntime._frontend import StoredModel, offload_experts, optimize
from qruntime._generation import TextGenerator
from qruntime._lowering.weights import Unsupported
from qruntime._model.hf_libraries import context_length, generation_defaults
from qruntime._model.offload import find_experts, layer_of
from qruntime._model.recipe import Recipe
from qruntime._model.schemes import AUTO, parse_scheme
from qruntime._optimize.optimizing import Optimization
from qruntime._text.templates import start_worker

_DRAFT_SCHEME = "w4a8"
_LONG_CONVERSION_SECONDS = 10


def _check_is_language_model(model: Any, path: str) -> None:
    if not (hasattr(model, "can_generate") and model.can_generate()) or model.config.is_encoder_decoder:
        raise ValueError(f"{path} is a {type(model).__name__}, not a causal language model")


class ModelLoader:
    """The model is built at once, so that a flag or a prompt can be refused before the long work of loading it."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments, (self.device, self.dtype) = arguments, common.device_and_dtype(arguments)
        self.scheme, self._settings = arguments.scheme or AUTO, sampling_settings(arguments)
        parse_scheme(self.scheme)
        self._compiles = getattr(arguments, "compile", False)
        if arguments.no_optimize and (arguments.cache_format or self._compiles):
            raise ValueError("--no-optimize cannot go with --cache-format or --compile")
        if arguments.threads:
            torch.set_num_threads(arguments.threads)
        common.require_transformers()
        if not getattr(arguments, "raw", False):
            start_worker()
        with status(f"opening {arguments.model}"), common.without_garbage_collection():
            self.stored = stored = StoredModel(arguments.model, self.dtype, self.device)
        if stored.is_quantized:
            refuse_conversion_flags(arguments)
        if arguments.cpu_experts:
            first = [name for name in find_experts(stored.model) if (layer_of(name) or 0) < arguments.cpu_experts]
            offload_experts(stored.model, first)
        self.report = Optimization("eager", "--no-optimize was given")

    def text_generator(self, **defaults: Any) -> TextGenerator:
        """With no engine yet. `defaults` are for the settings that neither the flags nor the model give."""
        arguments, model = self.arguments, self.stored.model
        _check_is_language_model(model, arguments.model)
        config = model.generation_config
        defaults = {"top_k": generation_defaults(config)["top_k"], **defaults}
        settings = {name: value for name, value in defaults.items() if getattr(config, name) is None} | self._settings
        most = arguments.max_new_tokens or config.max_new_tokens or arguments.usual_max_new_tokens
        return TextGenerator(model, self.stored.tokenizer(), most, arguments.stop, arguments.seed, **settings)

    def load(self) -> None:
        arguments, stored, start = self.arguments, self.stored, time.monotonic()
        with status(f"loading {arguments.model}"):
            if stored.is_quantized:
                stored.load()
            else:
                stored.load_converting(Recipe(self.scheme, **conversion_options(arguments, stored)))
            seconds = time.monotonic() - start
            if not arguments.no_optimize:
                self.report = optimize(stored.model, cache_format=arguments.cache_format, compile=self._compiles)
        if not stored.is_quantized and seconds > _LONG_CONVERSION_SECONDS:
            notice(f"quantizing took {seconds:.0f} seconds. To do it only once, run this, and then open FOLDER:")
            notice(f"  {self._quantize_command()}")
        if arguments.cache_format and (self.report.path == "eager" or "generate" in vars(stored.model)):
            raise ValueError(f"--cache-format needs a model that runs as a program, but {self.report.reason}")

    def _quantize_command(self) -> str:
        words = ["qruntime", "quantize", self.arguments.model, "--scheme", self.scheme]
        for flag in given_flags(self.arguments):
            value = getattr(self.arguments, flag[2:].replace("-", "_"))
            for each in (value if isinstance(value, list) else [value]) * (flag != "--scheme"):
                words += [flag] if each is True else [flag, "=".join(each) if isinstance(each, tuple) else str(each)]
        if self.device.type != "cpu":  # The scheme auto chooses by the device.
            words += ["--device", self.arguments.device]
        if self.arguments.dtype:
            words += ["--dtype", self.arguments.dtype]
        return shlex.join([*words, "-o", "FOLDER"])

    def start_engine(self, generator: TextGenerator) -> None:
        """Loads the model, and any draft model."""
        from qruntime._engine.programs import mtp_head, mtp_program, text_program  # Deferred: it imports transformers.

        arguments, model = self.arguments, self.stored.model
        small = None if arguments.draft in ("auto", "none") else self._open_draft_model(generator.tokenizer)
        self.load()
        try:
            program = text_program(model)
        except Unsupported as error:
            program, reason = None, self.report.reason or error
            if small or arguments.cache_size:
                flag = "--draft MODEL" if small else "--cache-size"
                raise ValueError(f"{flag} needs a model that runs as a program, but {reason}") from None
        draft_model: DraftModel | None = None
        if program and small:
            draft_model = self._load_draft_model(small, program.vocabulary)
        elif program and arguments.draft == "auto":
            draft_model = mtp_head(model, mtp_program(model))
        generator.engine = Engine(model, program, arguments.draft != "none", draft_model, arguments.cache_size)

    def _open_draft_model(self, tokenizer: Any) -> StoredModel:
        name = self.arguments.draft
        stored = StoredModel(name, self.dtype, self.device)
        _check_is_language_model(stored.model, name)
        own, other = tokenizer.get_vocab(), stored.tokenizer().get_vocab()
        # Models of one family may differ in a few added tokens, which then are merely never drafted right.
        if len(own.items() & other.items()) < 0.98 * min(len(own), len(other)):
            raise ValueError(f"the draft model {name} has another tokenizer than {self.arguments.model}")
        return stored

    def _load_draft_model(self, stored: StoredModel, vocabulary: int) -> DraftModel:
        from qruntime._engine.programs import text_program

        with status(f"loading {self.arguments.draft}"):
            stored.load() if stored.is_quantized else stored.load_converting(Recipe(_DRAFT_SCHEME, method="search"))
            report = optimize(stored.model, cache_format=self.arguments.cache_format)
        try:
            return DraftModel(text_program(stored.model), vocabulary, context_length(stored.model) or sys.maxsize)
        except Unsupported as error:
            raise ValueError(f"the draft model has to run as a program, but {report.reason or error}") from None

    def describe(self) -> dict[str, Any]:
        scheme = None if self.stored.is_quantized else str(parse_scheme(self.scheme))
        return {"model": self.arguments.model, "scheme": scheme, "path": self.report.path, "reason": self.report.reason}
