"""The example backend as its author would meet it: installed by pip, and used from other processes."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "numpy_backend"
USE = """
import torch, qruntime as qr

x, w = torch.randn(3, 64), qr.quantize(torch.randn(16, 64), "int8")
torch.testing.assert_close(qr.linear(x, w), x @ w.dequantize().T)
print(qr.explain(x, w), qr.explain(x, w, input_format="int8"), sep="\\n")
print(qr.explain(x, qr.quantize(torch.randn(16, 64), "int4-g32")).backend)
"""


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A folder of its own, so that the backend does not take over the other tests."""
    folder = tmp_path_factory.mktemp("example")
    source = shutil.copytree(EXAMPLE, folder / "source", ignore=shutil.ignore_patterns("build", "*.egg-info"))
    options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target", folder / "site"]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, source], check=True)
    return folder / "site"


def python(site, *arguments):
    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    options = {"env": {**os.environ, "PYTHONPATH": path}, "cwd": site.parent, "capture_output": True, "text": True}
    return subprocess.run([sys.executable, *arguments], **options)


def test_it_is_selected_for_what_it_takes(installed):
    done = python(installed, "-c", USE)
    assert done.stdout.splitlines() == ["numpy: float_inputs", "numpy: int8_inputs", "cpu"], done.stderr


def test_it_passes_the_suite(installed):
    done = python(installed, "-m", "qruntime", "check-backend", "numpy", "--json")
    assert done.returncode == 0, done.stdout + done.stderr
    kernels = {case["detail"] for case in json.loads(done.stdout)["cases"] if case["status"] == "passed"}
    assert kernels == {"int8_inputs", "float_inputs", "float_inputs (rounded inputs)"}


def test_a_wrong_kernel_fails_the_suite(installed, tmp_path):
    site = shutil.copytree(installed, tmp_path / "site", ignore=shutil.ignore_patterns("__pycache__"))
    module = site / "qruntime_numpy.py"
    module.write_text(module.read_text().replace("keepdim=True) / 127", "keepdim=True) / 126"))
    done = python(site, "-m", "qruntime", "check-backend", "numpy", "--op", "linear", "--element", "int8")
    assert done.returncode == 1 and "FAILED" in done.stdout, done.stdout + done.stderr
    assert "int8_inputs: " in done.stdout.partition("Failed:")[2]
    assert "float_inputs" not in done.stdout.partition("Failed:")[2]
