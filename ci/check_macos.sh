#!/usr/bin/env bash
# Compiles and links the extension for macOS against Apple's headers, and fails on any warning. Nothing is run.
set -euo pipefail
source ci/needs.sh
need_conda build/macos-python --platform osx-arm64 --no-deps python=3.11 # For its headers, which serve both.
headers=$PWD/build/macos-python/include/python3.11
for processor in aarch64 x86_64; do
  cross_build $processor-macos build/macos-$processor "-DQRUNTIME_PYTHON_HEADERS=$headers"
  echo "$processor-macos: built without warnings"
done
