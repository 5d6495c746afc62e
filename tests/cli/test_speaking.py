"""`generate` and `chat`, on a tiny model with a tokenizer of letters."""

import io
import json
import string
import sys

import pytest
import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models

import qruntime as qr
from qruntime._cli.main import main
from tests.optimize.families import CONFIGS, SIZES, randomized

TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}a:"


def saved(folder, config):
    torch.manual_seed(0)
    model = randomized(tf.AutoModelForCausalLM.from_config(config))
    qr.quantize_model(model, "w8a16")
    qr.save(model, folder)
    letters = Tokenizer(models.BPE({c: i for i, c in enumerate("é" + string.printable[:95])}, []))
    letters.decoder = decoders.Fuse()
    tf.PreTrainedTokenizerFast(tokenizer_object=letters, chat_template=TEMPLATE).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    config = CONFIGS["gemma3"]()
    config.max_position_embeddings, config.tie_word_embeddings = 128, False
    return saved(tmp_path_factory.mktemp("model"), config)


@pytest.fixture
def run(capsys, monkeypatch, model):
    def run(command, *flags, piped=b"", as_json=True, folder=model, status=0):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(piped), encoding="latin-1"))
        assert main([command, folder, "--max-new-tokens", "12", *flags, *["--json"] * as_json]) == status
        out, err = capsys.readouterr()
        return err if status else json.loads(out) if as_json else out

    return run


def test_a_piped_prompt_is_read_as_people_save_it(run):
    given = run("generate", "--prompt", "café")
    assert given["path"] == "native"
    assert run("generate", piped="\ufeffcafé\r\n".encode())["text"] == given["text"] != run("generate")["text"]
    assert run("generate", "--prompt", "café", "--no-optimize")["text"] == given["text"]
    assert run("generate", "--prompt", "café", "--system", "abc")["prompt_tokens"] == given["prompt_tokens"] + 6


def test_sampling_follows_the_seed(run):
    first, again, other = (run("generate", "--temperature", "2", "--seed", seed)["text"] for seed in "112")
    assert first == again != other
    assert run("generate", "--top-k", "1")["text"] == run("generate", "--temperature", "0")["text"]


def test_a_stop_string_is_neither_streamed_nor_returned(run):
    whole = run("generate")["text"]
    stop = whole[5:8]
    kept = whole[: whole.index(stop)]
    result = run("generate", "--stop", stop, "--stop", "never said")
    assert result["text"] == kept and result["new_tokens"] == len(kept) + 3
    assert run("generate", "--stop", stop, as_json=False).startswith(f"{kept}\n\nsize")


def test_threads(run):
    before = torch.get_num_threads()
    run("generate", "--threads", "3")
    assert torch.get_num_threads() == 3
    torch.set_num_threads(before)


def test_chat_keeps_its_cache_and_forgets_old_turns(run):
    lines = b"hello\n\nand then?\n" + b"a long line that fills the context\n" * 3
    turns = run("chat", "--system", "be", piped=lines)["turns"]
    assert [turn["text"] for turn in turns] == [
        t["text"] for t in run("chat", "--system", "be", "--no-optimize", piped=lines)["turns"]
    ]
    assert turns[0]["text"] == run("generate", "--system", "be", "--prompt", "hello")["text"]
    assert turns[1]["cached_tokens"] == turns[0]["prompt_tokens"] + 11
    assert len(turns) == 5 and max(turn["prompt_tokens"] for turn in turns) <= 128 - 12
    assert run("chat", "--system", "be", piped=b"hello", as_json=False).startswith(turns[0]["text"])


@pytest.mark.parametrize(
    ("flags", "piped", "message"),
    [
        ([], "café".encode("utf-16"), "not UTF-8"),
        ([], b"a" * 200, "context holds 128"),
        ([], b"a" * 10**6, "more than the model's context"),
        (["--raw", "--system", "be"], b"", "--system needs a chat template"),
        (["--temperature", "0", "--top-k", "3"], b"", "leave out --top-k"),
        (["--no-optimize", "--compile"], b"", "cannot go with"),
    ],
    ids=range(6),
)
def test_refusals(run, flags, piped, message):
    assert message in run("generate", *flags, piped=piped, status=1)


@pytest.mark.full
def test_a_compiled_step_says_the_same(run, tmp_path):
    folder = saved(tmp_path, tf.Starcoder2Config(**SIZES))
    eager, compiled = run("generate", folder=folder), run("generate", "--compile", folder=folder)
    assert (eager["path"], compiled["path"], compiled["text"]) == ("eager", "graph", eager["text"])
