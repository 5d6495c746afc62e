import json
import subprocess
import sys

import pytest

from qruntime._cli.main import COMMANDS, main

PROMPT = ["--prompt", "The capital of France is", "--max-new-tokens", "6", "--method", "round"]


def run_json(capsys, *arguments):
    assert main([*arguments, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("command", COMMANDS)
def test_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert "--json" in capsys.readouterr().out


def test_doctor_tries_each_backend_and_says_what_never_ran_on_hardware(capsys):
    backends = {backend["name"]: backend for backend in run_json(capsys, "doctor")["backends"]}
    assert backends["cpu"]["check"] == backends["reference"]["check"] == "works"
    assert main(["doctor"]) == 0
    text = capsys.readouterr().out
    assert "GPU" in backends["cuda"]["note"] and backends["cuda"]["note"] in text
    assert "NPU" in backends["ascend"]["note"] and backends["ascend"]["note"] in text


def test_bench_runs_on_the_native_kernels(capsys):
    arguments = ["bench", "--shape", "40", "200", "--rows", "1", "5"]
    results = run_json(capsys, *arguments)["results"]
    assert len(results) == 8
    assert all(r["backend"] == "cpu" and 0 < r["error"] < 0.15 for r in results)
    assert main(arguments) == 0
    assert "w4a8" in capsys.readouterr().out


def test_generate_streams_and_reports(capsys, distilgpt2):
    result = run_json(capsys, "generate", distilgpt2, "--scheme", "w8a8", *PROMPT)
    assert (result["new_tokens"], result["path"]) == (6, "native")
    assert result["bytes_after"] < result["bytes_before"] / 3.5
    assert {kernel["backend"] for kernel in result["kernels"]} == {"cpu"}
    assert sum(kernel["calls"] for kernel in result["kernels"]) == 6 * 4 + 1
    assert main(["generate", distilgpt2, "--scheme", "w8a8", *PROMPT]) == 0
    text = capsys.readouterr().out
    assert text.startswith(result["text"])
    assert "tokens/s" in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate", "./no-such-folder"], "no such file or folder"),
        (["generate", "./no-such-folder", "--scheme", "w4a9"], "unknown scheme"),
        (["bench", "--device", "abacus"], "abacus"),
        (["bench", "--shape", "1000000", "1000000"], "at most"),
    ],
)
def test_errors_take_one_line(arguments, message, capsys):
    assert main(arguments) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_importing_qruntime_and_asking_for_help_load_nothing_heavy():
    heavy = "transformers diffusers triton torch_npu torch._dynamo qruntime_cpu safetensors tokenizers psutil fastapi"
    program = f"""
import sys
from qruntime._cli.main import _parser
_parser().format_help()
assert not (found := set({heavy!r}.split()) & set(sys.modules)), found
"""
    subprocess.run([sys.executable, "-c", program], check=True)
