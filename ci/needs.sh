# Shell functions with which the checks install what they lack, or else name it.

# need TEST PACKAGE...: installs Debian packages unless the test passes.
need() {
  local test=$1 sudo=()
  shift
  eval "$test" >/dev/null 2>&1 && return
  [[ $(id -u) == 0 ]] || sudo=(sudo -n)
  if ! { "${sudo[@]}" apt-get update -qq && "${sudo[@]}" apt-get install -qq -y --no-install-recommends "$@"; } >/dev/null; then
    echo "This check needs these packages, and could not install them: $*" >&2
    exit 1
  fi
}

# need_conda FOLDER ARGUMENT...: makes an environment of conda-forge's packages, unless it is there.
need_conda() {
  local folder=$1
  shift
  [[ -e $folder/.ready ]] && return
  if ! command -v micromamba >/dev/null; then
    echo "This check needs micromamba (https://mamba.readthedocs.io), to install from conda-forge: $*" >&2
    exit 1
  fi
  micromamba create --yes --quiet --prefix "$(realpath -m "$folder")" --channel conda-forge "$@" >/dev/null
  touch "$folder/.ready"
}

# need_tools PACKAGE...: installs programs from PyPI into $tools, apart from the development environment.
tools=$PWD/build/tools
need_tools() {
  [[ -x $tools/bin/pip ]] || python3 -m venv "$tools"
  "$tools/bin/pip" install --quiet --no-compile "$@"
}

# cross_build TARGET FOLDER OPTION...: builds with the Clang and libc++ of cmake/zig.cmake. A warning is an error.
cross_build() {
  local target=$1 folder=$2
  shift 2
  need_tools "$(grep -o 'ziglang==[0-9.]*' pyproject.toml)" cmake ninja
  # zig has a cache of its own, and ccache does not know its command line.
  PATH=$tools/bin:$PATH cmake -S . -B "$folder" -G Ninja --toolchain cmake/zig.cmake "-DQRUNTIME_TARGET=$target" \
    "-DPython_EXECUTABLE=$tools/bin/python" -DCMAKE_BUILD_TYPE=Release -DCMAKE_COMPILE_WARNING_AS_ERROR=ON \
    -DCMAKE_CXX_COMPILER_LAUNCHER= "$@" >/dev/null
  "$tools/bin/ninja" -C "$folder" --quiet -j "${JOBS:-$(nproc)}"
}
