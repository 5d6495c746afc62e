#!/usr/bin/env bash
# Cross-builds for Windows, and runs under wine: first the standalone check, then the package beside Windows' own torch.
set -euo pipefail
source ci/needs.sh
rounds=${1:-60}
folder=$PWD/build/windows
python=$folder/python
packages=$python/Lib/site-packages

if [[ $(uname -sm) != "Linux x86_64" ]]; then
  echo "This check needs Linux on x86-64. On Windows itself, install the package and run pytest." >&2
  exit 1
fi
need "command -v wine" wine wine64
export WINEPREFIX=$folder/wine WINEDEBUG=-all
# numpy needs more of the C library than wine has, and conda's Python brings Microsoft's. Nothing needs .NET or a browser.
export WINEDLLOVERRIDES="ucrtbase=n,b;mscoree,mshtml,winedbg.exe="
export KMP_AFFINITY=disabled # Intel's OpenMP would ask about NUMA nodes, which wine 8 cannot answer.
# Through a pipe, since wine is particular about its standard streams.
run() { wine "$@" </dev/null 2>&1 | cat; }

mkdir -p "$folder"
[[ -d $WINEPREFIX ]] || run winecfg -v win10 >/dev/null

echo "The standalone check"
cross_build x86_64-windows-gnu "$folder/build" -DQRUNTIME_CHECK=ON
run "$folder/build/check.exe" "$rounds"

echo "The extension"
need_conda "$python" --platform win-64 python=3.11
cross_build x86_64-windows-gnu "$folder/build" -DQRUNTIME_CHECK=OFF \
  "-DQRUNTIME_PYTHON_HEADERS=$python/include" "-DQRUNTIME_PYTHON_LIBS=$python/libs"
"$tools/bin/python" -m ziglang cc -target x86_64-windows-gnu -O2 -shared ci/windows/bcryptprimitives.c \
  -o "$python/bcryptprimitives.dll"

need_tools uv
install=("$tools/bin/uv" pip install --quiet --python "$tools" --python-version 3.11 --target "$packages")
"${install[@]}" --python-platform windows --constraint constraints.txt --requirement pyproject.toml --extra hf \
  hypothesis pytest diffusers
"${install[@]}" --reinstall --no-deps --config-setting wheel.cmake=false --config-setting wheel.py-api=py3 .
cp "$folder/build/_native.pyd" "$packages/qruntime_cpu/"

# -P keeps the checkout off the path, so that the installed copy runs.
run "$python/python.exe" -P -m qruntime doctor
run "$python/python.exe" -P -m qruntime check-backend cpu | tail -n 12
run "$python/python.exe" -P ci/tiny_model.py
run "$python/python.exe" -m pytest -q -p no:cacheprovider tests/platforms/test_threads.py tests/platforms/test_files.py \
  tests/checkpoints/test_atomic_saves.py
