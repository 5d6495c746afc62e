"""Show which backends can run here and why the others cannot, and try each on a small matmul."""

import argparse
import dataclasses
import platform
import warnings
from typing import Any

import torch

import qruntime as qr
from qruntime._cli.common import table
from qruntime._dispatch.interface import Backend
from qruntime._dispatch.registry import BackendStatus, environment_choice, installed_backends


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def _try_out(backend: BackendStatus) -> tuple[bool, str]:
    device = backend.device_type or "cpu"
    try:
        # Small whole numbers, so that the matmul is exact in any arithmetic.
        codes = (torch.arange(32 * 64).view(32, 64) % 7 - 3).to(torch.int8)
        x, scale = torch.ones(1, 64, dtype=torch.bfloat16, device=device), torch.ones(32, device=device)
        with qr.use_backend(backend.name), warnings.catch_warnings(action="ignore"):
            y = qr.linear(x, codes.to(device), scale)
    except qr.BackendError:
        return True, "declines int8"
    except Exception as error:
        return False, f"FAILED: {type(error).__name__}: {error}"
    return (True, "works") if torch.equal(y[0].cpu().long(), codes.sum(1)) else (False, "FAILED: a wrong result")


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    backends, problems = [], []
    for backend in qr.list_backends():
        works, check = _try_out(backend) if backend.available else (True, None)
        backends.append(dataclasses.asdict(backend) | {"check": check})
        problems += [] if works else [f"the {backend.name} backend is broken"]
    try:
        environment_choice()
    except qr.BackendError as error:
        problems.append(str(error))
    return {
        "ok": not problems,
        "qruntime": qr.__version__,
        "torch": torch.__version__,
        "python": platform.python_version(),
        "machine": f"{platform.system()} {platform.machine()}",
        "threads": torch.get_num_threads(),
        "backends": backends,
        "problems": problems,
        "advice": [b.advice for b in installed_backends().values() if isinstance(b, Backend) and b.advice],
    }


def show(result: dict[str, Any]) -> str:
    rows = [
        (b["name"], b["check"] or "unavailable", "; ".join(filter(None, (b["reason"], b["note"]))))
        for b in result["backends"]
    ]
    versions = "qruntime {qruntime}, torch {torch}, Python {python}, {machine}, {threads} threads".format(**result)
    return "\n".join([versions, "", table(("backend", "status", ""), rows), *result["advice"], *result["problems"]])
