"""Install the last commit in each way that users do, and run it from outside the checkout.

The first install brings the declared dependencies into a new virtual environment. Each later one goes into a new
environment that sees only those, since torch is large. The C++ is built three times, through ccache if there is one.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BENCH = ("bench", "--shape", "512", "512", "--rows", "1", "16", "--json")
# In CPU seconds, which other work on the machine disturbs less than it does the clock.
TIME_IMPORTS = """
from time import process_time as now
start = now(); import torch; middle = now(); import qruntime; print((now() - middle) / (middle - start))
"""
MOST_IMPORT_SHARE = 0.10


def run(*command: str | Path, **variables: str) -> subprocess.CompletedProcess[str]:
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    require(done.returncode == 0, f"{' '.join(map(str, command))}\n{done.stdout}{done.stderr}")
    return done


def require(condition: bool, failure: str) -> None:
    if not condition:
        sys.exit(f"FAILED: {failure}")


class Environment:
    def __init__(self, folder: Path, shared: "Environment | None" = None) -> None:
        venv.create(folder, with_pip=True)
        self.python, self.command = folder / "bin" / "python", folder / "bin" / "qruntime"
        (self.packages,) = folder.glob("lib/python*/site-packages")
        if shared:
            (self.packages / "dependencies.pth").write_text(f"{shared.packages}\n")

    def install(self, requirement: str | Path, **variables: str) -> None:
        pip = (self.python, "-m", "pip", "install", "--no-cache-dir", "--constraint", ROOT / "constraints.txt")
        run(*pip, requirement, **variables)

    def bench(self) -> tuple[set[str], str]:
        """The backends that ran, and the warnings."""
        location = run(self.python, "-c", "import qruntime; print(qruntime.__file__)").stdout
        require(location.startswith(str(self.packages)), f"qruntime was imported from {location}")
        done = run(self.command, *BENCH)
        return {result["backend"] for result in json.loads(done.stdout)["results"]}, done.stderr


def check_native(name: str, environment: Environment, requirement: str | Path) -> None:
    environment.install(requirement)
    backends, warnings = environment.bench()
    require(backends == {"cpu"}, f"{name}: the benchmark ran on {backends}\n{warnings}")
    print(f"{name}: `qruntime bench` ran on the native kernels", flush=True)


def check_no_compiler(environment: Environment, sdist: Path) -> None:
    environment.install(sdist, CC="no-such-compiler", CXX="no-such-compiler")
    backends, warnings = environment.bench()
    require(backends == {"reference"}, f"with no compiler, the benchmark ran on {backends}")
    doctor = run(environment.command, "doctor").stdout
    for name, text in (("the warning", warnings), ("doctor", doctor)):
        require("native CPU kernels" in text and "compiler" in text, f"{name} does not say what was lost:\n{text}")
    print("no compiler: ran on the reference; the warning and `qruntime doctor` say what was lost", flush=True)


def check_import_time(environment: Environment) -> None:
    share = sorted(float(run(environment.python, "-c", TIME_IMPORTS).stdout) for _ in range(5))[2]
    print(f"`import qruntime` adds {share:.1%} to `import torch` (median of 5)", flush=True)
    require(share < MOST_IMPORT_SHARE, f"that is over {MOST_IMPORT_SHARE:.0%}")


def main(work: Path) -> None:
    os.chdir(work)
    for name in ("PYTHONPATH", "QRUNTIME_BACKEND", "QRUNTIME_REQUIRE_NATIVE"):
        os.environ.pop(name, None)
    os.environ["TMPDIR"] = str(work)
    if shutil.which("ccache"):
        os.environ |= {"CMAKE_CXX_COMPILER_LAUNCHER": "ccache", "CCACHE_BASEDIR": str(work), "CCACHE_NOHASHDIR": "1"}

    run("git", "clone", ROOT, work / "source")
    tools = Environment(work / "tools")
    tools.install("build")
    run(tools.python, "-m", "build", "--outdir", work / "dist", work / "source", QRUNTIME_REQUIRE_NATIVE="1")
    (wheel,), (sdist,) = ((work / "dist").glob(pattern) for pattern in ("*.whl", "*.tar.gz"))
    print(*(f"built {file.name}, {file.stat().st_size / 1e6:.1f} MB" for file in (wheel, sdist)), sep="\n", flush=True)

    first = Environment(work / "wheel")
    check_native("wheel", first, wheel)
    check_import_time(first)
    run(first.python, "-m", "pip", "uninstall", "--yes", "qruntime")
    check_native("sdist", Environment(work / "sdist", first), sdist)
    check_native("git", Environment(work / "git", first), f"git+{(work / 'source').as_uri()}")
    check_no_compiler(Environment(work / "no-compiler", first), sdist)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder).resolve())
