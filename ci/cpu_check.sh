#!/usr/bin/env bash
# Builds and runs the standalone check of the CPU kernels: cpu_check.sh sanitized|threads|emulated|arm [ROUNDS]
# Compiling takes most of the time, so it builds a sample of the instruction sets unless EVERY_ISA is set.
set -euo pipefail
kind=$1
rounds=${2:-100}
folder=${BUILD_DIR:-build}/cpu-check-$kind
runner=() only=()

source ci/needs.sh

if [[ $kind != sanitized && $kind != threads && $(uname -m) != x86_64 ]]; then
  echo "Skipping the $kind check: it is for x86-64 hosts."
  exit 0
fi

need "command -v cmake && command -v c++" cmake g++
case $kind in
  sanitized) # The instruction sets that this processor has.
    flags="-O1 -fsanitize=address,undefined -fno-sanitize-recover=all"
    wider=""
    grep -qw avx_vnni /proc/cpuinfo && wider+=";avxvnni"
    grep -qw avx512bw /proc/cpuinfo && wider+=";avx512"
    grep -qw avx512_vnni /proc/cpuinfo && wider+=";avx512vnni"
    options=("-DQRUNTIME_ISAS=scalar;neon;avx2${EVERY_ISA:+$wider}")
    ;;
  threads) # Threads are the drivers' business, so one instruction set will do.
    flags="-O1 -fsanitize=thread"
    options=(-DQRUNTIME_ISAS=scalar)
    only=(plan)
    runner=(setarch -R) # Older sanitizers fail where addresses are randomized too widely.
    ;;
  emulated) # With a model of AMX's tiles.
    need "c++ -E -x c++ -include simde/x86/avx512/dpbusd.h /dev/null" libsimde-dev
    flags="-O1 -fsanitize=address"
    options=(-DQRUNTIME_EMULATE=ON "-DQRUNTIME_ISAS=scalar;avx512vnni${EVERY_ISA:+;avxvnni;avx512}")
    ;;
  arm)
    need "command -v aarch64-linux-gnu-g++ && command -v qemu-aarch64" g++-aarch64-linux-gnu qemu-user
    flags="-O2"
    options=(-DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++
      -DCMAKE_EXE_LINKER_FLAGS=-static)
    runner=(qemu-aarch64 -cpu max)
    ;;
  *)
    echo "usage: $0 sanitized|threads|emulated|arm [ROUNDS]" >&2
    exit 2
    ;;
esac

cmake -S . -B "$folder" -DQRUNTIME_CHECK=ON "-DCMAKE_CXX_FLAGS=$flags" "${options[@]}" >/dev/null
cmake --build "$folder" --parallel "${JOBS:-$(nproc)}" >/dev/null
"${runner[@]}" "$folder/check" "$rounds" "${only[@]}" | tee "$folder/results"

fail() { echo "FAILED: $1" >&2 && exit 1; }
# A matrix unit that fails its trial drops out without a word, so ask whether it ran.
require_unit() { grep -qE "^$1: .* [1-9][0-9]* of them" "$folder/results" || fail "no case ran on $1"; }
# require_best ISA COMMAND...
require_best() {
  local results
  results=$("${@:2}") || fail "${*:2}"$'\n'"$results"
  [[ $results == "$1:"* ]] || fail "${*:2} did not fall back to $1"
}
case $kind in
  emulated)
    require_unit amx
    for fault in sign lane zero; do require_best avx512vnni env QRUNTIME_PLANTED_FAULT=$fault "$folder/check" 0; done
    echo "amx: falls back to avx512vnni on each of three planted faults"
    ;;
  arm)
    require_unit i8mm
    require_best neon qemu-aarch64 -cpu neoverse-n1 "$folder/check" 3
    echo "i8mm: falls back to neon on a processor without it"
    ;;
esac
