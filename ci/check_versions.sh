#!/usr/bin/env bash
# Installs the package beside other versions of what it needs, in an environment of its own: check_versions.sh oldest|newest
# PYTHON names another interpreter. Linux's torch comes with 3 GB of CUDA libraries, unless UV_TORCH_BACKEND=cpu is set.
set -euo pipefail
source ci/needs.sh
kind=$1
shift
folder=$PWD/build/$kind
export QRUNTIME_REQUIRE_NATIVE=1

need "command -v c++" g++
need_tools uv
install=("$tools/bin/uv" pip install --quiet --python "$folder")
case $kind in
  oldest) version=3.11 requirements=(--resolution lowest-direct --extra hf) ;;
  newest) version=3.13 requirements=(--upgrade --extra dev) ;;
  *) echo "usage: $0 oldest|newest [PYTEST ARGUMENT...]" >&2 && exit 2 ;;
esac
if ! "$tools/bin/uv" venv --quiet --allow-existing --no-project --python "${PYTHON:-$version}" "$folder"; then
  echo "This check needs Python $version: install it, or name it as PYTHON=/path/to/python." >&2
  exit 1
fi
"${install[@]}" --requirement pyproject.toml "${requirements[@]}"
"${install[@]}" scikit-build-core pip
"${install[@]}" --reinstall --no-deps --no-build-isolation --config-setting "build-dir=$folder-cmake" --editable .
"$tools/bin/uv" pip freeze --quiet --python "$folder" | grep -E '^(torch|transformers|accelerate|numpy|pluggy|tqdm|jinja2|psutil)=='

export PATH=$folder/bin:$PATH
qruntime doctor
if [[ $kind == newest ]]; then
  exec python -m pytest -q "$@"
fi
qruntime check-backend cpu | tail -n 12
python ci/tiny_model.py
make --no-print-directory --old-file=setup demo "VENV=$folder"
