"""`generate` and `chat`, on a tiny model with a tokenizer of letters."""

import io
import json
import logging
import shlex
import shutil
import string
import subprocess
import sys
import warnings

import pytest
import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models

import qruntime as qr
from qruntime._cli import doctor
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


def test_a_quantized_model_starts_without_the_code_that_converts(model):
    unused = ("qruntime._accuracy", "qruntime._conversion.driver", "qruntime._checkpoints.foreign.detect")
    unused += ("qruntime._checkpoints.gguf", "qruntime._server", "prompt_toolkit", "diffusers", "peft")
    program = f"""
import gc, sys
from qruntime._cli.main import main
assert main() == 0 and gc.isenabled()
assert not (found := set({unused}) & set(sys.modules)), found
"""
    subprocess.run([sys.executable, "-c", program, "generate", model, "--prompt=a", "--max-new-tokens=1"], check=True)


def test_a_float_model_gets_the_scheme_auto(run, model, tmp_path):
    qr.save(qr.dequantize_model(qr.load(model)), tmp_path)
    assert run("generate", "--prompt", "a", folder=str(tmp_path))["scheme"] == "auto"


def test_a_long_conversion_names_the_command_that_keeps_it(model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("qruntime._cli.loading._LONG_CONVERSION_SECONDS", 0)
    qr.save(qr.dequantize_model(qr.load(model)), "my model")
    flags = ["--scheme=w8a16", "--dtype=bfloat16", "--skip=*.mlp", "--override=*.o_proj=int4"]
    assert main(["generate", "my model", "--prompt=a", "--max-new-tokens=1", *flags]) == 0
    assert main(shlex.split(capsys.readouterr().err.splitlines()[-1])[1:]) == 0
    layer = qr.load("FOLDER").model.layers[0]
    assert layer.self_attn.o_proj.weight.format.bits == 4 and layer.self_attn.o_proj.weight.dtype == torch.bfloat16
    assert not isinstance(layer.mlp.up_proj.weight, qr.QTensor)


def test_a_piped_prompt_is_read_as_people_save_it(run):
    given = run("generate", "--prompt", "café")
    assert given["path"] == "native"
    assert run("generate", piped="\ufeffcafé\r\n".encode())["text"] == given["text"] != run("generate")["text"]
    assert run("generate", "--prompt", "café", "--no-optimize")["text"] == given["text"]
    assert run("generate", "--prompt", "café", "--system", "abc")["prompt_tokens"] == given["prompt_tokens"] + 6


def test_sampling_follows_the_seed(run):
    first, again, other = (run("generate", "--temperature", "2", "--seed", seed)["text"] for seed in "112")
    assert first == again != other
    unlimited, whole = (run("generate", "--temperature=9", "--seed=1", f"--top-k={k}")["text"] for k in (0, 1000))
    assert unlimited == whole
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


@pytest.fixture
def configured(model, tmp_path):
    def configured(**settings):
        folder = shutil.copytree(model, tmp_path / "configured", dirs_exist_ok=True)
        (folder / "generation_config.json").write_text(json.dumps(settings))
        return str(folder)

    return configured


def test_the_generation_config_is_followed_and_flags_overrule_it(run, configured):
    greedy = run("generate")["text"]
    folder = configured(do_sample=True, temperature=2.0)
    sampled = run("generate", "--seed", "1", folder=folder)["text"]
    assert sampled == run("generate", "--seed", "1", "--temperature", "2")["text"] != greedy
    assert run("generate", "--temperature", "0", folder=folder)["text"] == greedy
    stop = greedy[4:6]
    assert run("generate", folder=configured(stop_strings=stop))["text"] == greedy[: greedy.index(stop)]
    idle = dict(use_cache=False, cache_implementation="static", return_dict_in_generate=True, max_length=5)
    turns = run("chat", piped=b"a\nb\n", folder=configured(**idle))["turns"]
    assert turns[1]["cached_tokens"] > 0 and turns[1]["text"] == run("chat", piped=b"a\nb\n")["turns"][1]["text"]


def test_beams_give_what_transformers_gives(run, configured):
    folder = configured(num_beams=3, num_return_sequences=2)
    tokenizer, ids = qr.load_tokenizer(folder), torch.tensor([[5, 6]])
    right = tokenizer.decode(qr.load(folder).generate(ids, max_new_tokens=12)[0, 2:])
    assert run("generate", "--raw", "--prompt", tokenizer.decode(ids[0]), folder=folder)["text"] == right
    assert len(run("chat", piped=b"a\nb\n", folder=folder)["turns"]) == 2


def test_yarn_stretches_the_context(run, tmp_path):
    rope = dict(rope_type="yarn", rope_theta=1e4, factor=4.0, original_max_position_embeddings=16)
    folder = saved(tmp_path, tf.Qwen3Config(**SIZES | dict(max_position_embeddings=16, rope_parameters=rope)))
    assert run("generate", "--raw", "--prompt", "a" * 60, folder=folder)["prompt_tokens"] == 60
    assert "context holds 64" in run("generate", "--raw", "--prompt", "a" * 64, folder=folder, status=1)


def test_control_codes_do_not_reach_the_terminal(run, model, tmp_path):
    folder, code = shutil.copytree(model, tmp_path / "model"), "\x1b]0;title\x07\x9b"
    letter = run("generate")["text"][0]
    values = json.loads((folder / "tokenizer.json").read_text())
    values["model"]["vocab"][code] = values["model"]["vocab"].pop(letter)
    (folder / "tokenizer.json").write_text(json.dumps(values))
    flags = ("--prompt", "What is the capital of France?")
    assert run("generate", *flags, folder=str(folder))["text"].startswith(code)  # JSON has the text as it is.
    assert run("generate", *flags, folder=str(folder), as_json=False).startswith(r"\x1b]0;title\x07\x9b")
    (folder / "chat_template.jinja").write_text("{{ raise_exception('" + code + "') }}", encoding="utf-8")
    assert r"\x1b]0;title\x07\x9b" in run("generate", folder=str(folder), status=1)


def test_nor_do_those_in_warnings_and_logs(monkeypatch, caplog):
    def complain(arguments):
        logging.getLogger("a library").warning("the key %s", "\x1b[2J")
        return {"warning": warnings.formatwarning("\x1b[2J", UserWarning, "file", 1)}

    monkeypatch.setattr(doctor, "run", complain)
    monkeypatch.setattr(doctor, "show", lambda result: seen.append(result["warning"]) or "")
    seen = []
    assert main(["doctor"]) == 0
    assert seen == ["qruntime: warning: \\x1b[2J\n"] and caplog.messages == [r"the key \x1b[2J"]
    assert str(qr.CheckpointError("\x1b[2J")) == r"\x1b[2J"


@pytest.mark.full
def test_a_compiled_step_says_the_same(run, tmp_path):
    folder = saved(tmp_path, tf.Starcoder2Config(**SIZES))
    eager, compiled = run("generate", folder=folder), run("generate", "--compile", folder=folder)
    assert (eager["path"], compiled["path"], compiled["text"]) == ("eager", "graph", eager["text"])
