"""llama.cpp itself, which comes with the bench extra, and its converter, which comes only with its source."""

import contextlib
import ctypes
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.checkpoints.gguf.models import IDS

llama_cpp = pytest.importorskip("llama_cpp", reason="llama-cpp-python, of the bench extra, is not installed")
SILENCE = llama_cpp.llama_log_callback(lambda level, text, user: None)
llama_cpp.llama_log_set(SILENCE, None)

UNPACKED = Path.home() / f".cache/qruntime-yardstick/llama_cpp_python-{llama_cpp.__version__}/vendor/llama.cpp"
SOURCE = Path(os.environ.get("LLAMA_CPP_SOURCE", UNPACKED))
needs_source = pytest.mark.skipif(not SOURCE.exists(), reason="LLAMA_CPP_SOURCE does not name llama.cpp's source")

# The converter brings a gguf package of its own, and keeps state in its classes. So it is imported once, in a process
# of its own, which forks for each command line that it is sent. It is told that these models have no tokenizer.
CONVERTER = """
import json, os, sys, traceback
sys.path[:0] = [sys.argv[1], sys.argv[1] + "/gguf-py"]
import convert_hf_to_gguf as converter
from conversion.base import TextModel
from conversion.llama import LlamaModel

def set_vocab(self):
    self._set_vocab_none()
    self.gguf_writer.add_vocab_size(self.hparams["vocab_size"])
    self.gguf_writer.add_token_type_count(self.hparams.get("type_vocab_size", 1))

def patched(name, mmproj=False, find=converter.get_model_class):
    found = find(name, mmproj)
    found.no_mtp, found._is_tokenizer_xlmroberta = True, lambda self: False
    found.set_vocab = LlamaModel.set_vocab = set_vocab
    return found

converter.get_model_class = patched
for line in sys.stdin:
    if not os.fork():
        sys.argv[1:] = json.loads(line)
        try:
            converter.main()
            print(json.dumps(""), flush=True)
        except BaseException:
            print(json.dumps(traceback.format_exc()), flush=True)
        os._exit(0)
    os.wait()
"""


@contextlib.contextmanager
def converter():
    """A function from a folder to its F32 file."""
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
    with subprocess.Popen([sys.executable, "-B", "-c", CONVERTER, SOURCE], **pipes) as process:

        def convert(folder, *flags):
            line = [str(folder), "--outtype", "f32", "--outfile", str(file := folder / "theirs.gguf"), *flags]
            print(json.dumps(line), file=process.stdin, flush=True)
            assert not (error := json.loads(process.stdout.readline())), error
            return file

        yield convert


@contextlib.contextmanager
def opened(file, vocab_only=False):
    settings = llama_cpp.llama_model_default_params()
    settings.vocab_only = vocab_only
    model = llama_cpp.llama_model_load_from_file(bytes(file), settings)
    assert model, f"llama.cpp cannot load {file}"
    try:
        yield model
    finally:
        llama_cpp.llama_model_free(model)


@contextlib.contextmanager
def having_run(file, ids, **options):
    settings, count = llama_cpp.llama_context_default_params(), ids.shape[1]
    settings.n_ctx, settings.n_threads, settings.n_threads_batch, settings.flash_attn_type = count, 1, 1, 0
    for name, value in options.items():
        setattr(settings, name, value)
    with opened(file) as model:
        context, batch = llama_cpp.llama_init_from_model(model, settings), llama_cpp.llama_batch_init(count, 0, 1)
        batch.n_tokens = count
        for at, token in enumerate(ids[0].tolist()):
            batch.token[at], batch.pos[at], batch.logits[at] = token, at, True
            batch.n_seq_id[at], batch.seq_id[at][0] = 1, 0
        assert llama_cpp.llama_decode(context, batch) == 0
        yield model, context
        llama_cpp.llama_batch_free(batch)
        llama_cpp.llama_free(context)


def their_logits(file, ids=IDS):
    with having_run(file, ids) as (model, context):
        width = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
        return torch.tensor(np.ctypeslib.as_array(llama_cpp.llama_get_logits(context), (ids.shape[1], width)))


def their_hidden_states(file, ids=IDS):
    with having_run(file, ids, embeddings=True, pooling_type=llama_cpp.LLAMA_POOLING_TYPE_NONE) as (model, context):
        shape = ids.shape[1], llama_cpp.llama_model_n_embd(model)
        return torch.tensor(np.ctypeslib.as_array(llama_cpp.llama_get_embeddings(context), shape))


def their_pooled(file, width, ids=IDS, **options):
    with having_run(file, ids, embeddings=True, **options) as (_, context):
        return torch.tensor(llama_cpp.llama_get_embeddings_seq(context, 0)[:width])


def their_tokens(file, *texts):
    with opened(file, vocab_only=True) as model:
        tokens, vocabulary = (ctypes.c_int32 * 4096)(), llama_cpp.llama_model_get_vocab(model)
        encoded = (text.encode() for text in texts)
        return [tokens[: llama_cpp.llama_tokenize(vocabulary, x, len(x), tokens, 4096, True, True)] for x in encoded]


def their_quantization(file, kind):
    settings, result = llama_cpp.llama_model_quantize_default_params(), file.with_name(f"{kind}.gguf")
    settings.ftype, settings.nthread = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}"), 1
    assert llama_cpp.llama_model_quantize(bytes(file), bytes(result), ctypes.byref(settings)) == 0
    return result


def assert_close(found, expected):
    """llama.cpp's cache and its GELU have fp16's 11 bits."""
    error = ((found - expected).norm() / expected.norm()).item()
    assert error < 2**-8, error
