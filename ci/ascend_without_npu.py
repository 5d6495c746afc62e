"""Run Python with the real torch_npu and torchair, on a machine with no NPU and no CANN.

    python ci/ascend_without_npu.py -m pytest tests/ascend

Without CANN, an installed torch-npu breaks `import torch`. So it goes into a folder under build/, beside a library
that stubs each CANN symbol it links to, and only the child process sees either. Needs Linux, gcc, nm and a CPU torch.
"""

import os
import re
import shutil
import subprocess
import sys
from importlib.metadata import requires, version
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CANN_LIBRARIES = (
    *("ascendcl", "hccl", "acl_op_compiler", "acl_tdt_channel"),
    *("ge_runner", "graph", "fmk_parser", "ascend_protobuf"),
)
CANN_SYMBOL = re.compile(r"acl|rt[A-Z]|Hccl|Msprof|_ZNK?2ge|_ZNK?4gert|[a-z]+_s$")
# Every other entry point only returns an error code.
STUB_BODIES = {
    "aclrtGetSocName": 'const char *aclrtGetSocName(void) { return "Ascend910B1"; }',
    "aclGetRecentErrMsg": 'const char *aclGetRecentErrMsg(void) { return "CANN is a stub here"; }',
    "aclrtGetDeviceCount": "int aclrtGetDeviceCount(unsigned *count) { *count = 0; return 0; }",
}


def install(folder: Path, torch_minor: str) -> None:
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--target", str(folder)]
    subprocess.run([*pip, f"torch-npu=={torch_minor}.*", "protobuf", "pyyaml"], check=True)


def build_stubs(folder: Path, stubs: Path) -> None:
    """One shared object under each library's name. The wheel binds its symbols at load, so all must exist."""
    objects = [str(path) for path in (folder / "torch_npu").rglob("*.so") if "atb" not in path.name]
    listing = subprocess.check_output(["nm", "-D", "--undefined-only", *objects], text=True)
    names = {name for name in re.findall(r" U (\w+)$", listing, re.MULTILINE) if CANN_SYMBOL.match(name)}
    bodies = {name: f"long {name}(void) {{ return 100000; }}" for name in sorted(names)} | STUB_BODIES
    stubs.mkdir()
    (stubs / "stub.c").write_text("\n".join(bodies.values()))
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", "stub.so", "stub.c"], cwd=stubs, check=True)
    for library in CANN_LIBRARIES:
        (stubs / f"lib{library}.so").symlink_to("stub.so")


def main() -> None:
    torch_version = version("torch")
    if "+cpu" not in torch_version and any(need.startswith(("nvidia", "cuda")) for need in requires("torch") or ()):
        sys.exit(f"torch-npu refuses to load beside CUDA, so this needs a CPU build of torch, not {torch_version}")
    torch_minor = ".".join(torch_version.split(".")[:2])
    folder = ROOT / "build" / f"torch-npu-{torch_minor}-{sys.implementation.cache_tag}"
    stubs, ready = folder / "cann-stubs", folder / "ready"
    if not ready.exists():
        shutil.rmtree(folder, ignore_errors=True)
        install(folder, torch_minor)
        build_stubs(folder, stubs)
        ready.touch()
    environment = {name: value for name, value in os.environ.items() if name != "ASCEND_HOME_PATH"}
    environment["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "1"
    for name, path in (("PYTHONPATH", folder), ("LD_LIBRARY_PATH", stubs)):
        environment[name] = os.pathsep.join(filter(None, [str(path), os.environ.get(name)]))
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], environment)


if __name__ == "__main__":
    main()
