"""Serve a language model or an encoder through OpenAI's HTTP API."""

import argparse
import gc
import importlib.util
import os
import signal
from typing import TYPE_CHECKING, Any

from qruntime._checkpoints.pooling import POOLING_CONFIG, POOLINGS, read_pooling
from qruntime._checkpoints.tokenizers import load_chat_processor
from qruntime._cli.generation_flags import add_generation_arguments
from qruntime._cli.loading import ModelLoader
from qruntime._cli.terminal import notice

if TYPE_CHECKING:
    from qruntime._server.embeddings import Embedder
    from qruntime._server.prompting import Prompter
    from qruntime._server.server import Server

_PACKAGES = ("fastapi", "uvicorn", "llguidance", "prometheus_client", "PIL")
_KEY_VARIABLE = "QRUNTIME_API_KEY"


def _port(text: str) -> int:
    if not (text.isdecimal() and int(text) < 1 << 16):
        raise argparse.ArgumentTypeError(f"expected a port from 0 to 65535, got {text!r}")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("server").add_argument
    add("--host", default="127.0.0.1", help="any address but loopback needs --api-key (default: 127.0.0.1)")
    add("--port", type=_port, default=8000, help="0 takes any that is free (default: 8000)")
    add("--api-key", metavar="KEY", help=f"that clients must send (default: ${_KEY_VARIABLE}, or none)")
    add("--pooling", choices=POOLINGS, help="serve embeddings, pooled so (default: as the checkpoint says, or mean)")
    add_generation_arguments(parser, max_new_tokens=None)


def _prompter(loader: ModelLoader) -> "Prompter":
    from qruntime._server.prompting import Prompter

    # As in OpenAI's API, a request samples from the whole distribution unless something says otherwise.
    generator = loader.text_generator(do_sample=True, top_k=0)
    generator.config.num_beams = 1
    loader.start_engine(generator)
    return Prompter(generator, loader.arguments.system, lambda: load_chat_processor(loader.stored.source.folder))


def _embedder(loader: ModelLoader) -> "Embedder":
    from qruntime._server.embeddings import Embedder

    arguments, model = loader.arguments, loader.stored.model
    if getattr(model, "main_input_name", None) != "input_ids" or model.config.is_encoder_decoder:
        raise ValueError(f"{arguments.model} is a {type(model).__name__}, neither a language model nor a text encoder")
    pooling = POOLINGS.get(arguments.pooling) or read_pooling(
        arguments.model, loader.stored.source.origin, model.config
    )
    if pooling is None:
        notice("The checkpoint names no pooling, so an embedding is the mean of its tokens; see --pooling.")
    tokenizer = loader.stored.tokenizer()
    loader.load()
    return Embedder(model, tokenizer, pooling or "mean")


def open_server(arguments: argparse.Namespace) -> tuple["Server", dict[str, Any]]:
    """Bind the port and load the model. The server answers once its `run` is called."""
    if missing := [name for name in _PACKAGES if importlib.util.find_spec(name) is None]:
        raise ImportError(f'this command needs {missing[0]}: in the qruntime checkout, run pip install ".[serve]"')
    from qruntime._server.app import Api
    from qruntime._server.server import Server, bind

    key = (os.environ.get(_KEY_VARIABLE) or None) if arguments.api_key is None else arguments.api_key
    if key is not None and not (key and key.isascii() and key.isprintable() and key == key.strip()):
        raise ValueError("the API key must be printable ASCII, not empty, and with no space at either end")
    listener = bind(arguments.host, arguments.port, key)
    loader = ModelLoader(arguments)
    writes = hasattr(model := loader.stored.model, "can_generate") and model.can_generate()
    embeds = arguments.pooling or not writes or (loader.stored.source.folder / POOLING_CONFIG).exists()
    server = Server(Api(arguments.model, _embedder(loader) if embeds else _prompter(loader)), listener, key)
    return server, loader.describe() | {"url": server.url}


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    server, result = open_server(arguments)
    gc.freeze()  # A full collection would walk all of torch and transformers, and stall every stream.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: server.stop())
    path = result["path"] + (f" ({result['reason']})" if result["reason"] else "")
    notice(f"Serving {arguments.model} at {server.url} on the path {path}. Ctrl-C stops it.")
    server.run()
    return result


def show(result: dict[str, Any]) -> str:
    return ""
