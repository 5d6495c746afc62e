name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: true

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.12", "3.13"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          cache: pip
          cache-dependency-path: constraints.txt
      - name: Install torch's CPU build, which the Ascend checks need
        run: |
          python -m venv .venv
          pipx run uv pip install --python .venv --torch-backend cpu -c constraints.txt torch
      - run: .ci/run

  # What takes too long for .ci/run. check-macos compiles with Clang and libc++, for Arm and x86-64.
  platforms:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        target: [check-macos, check-windows, check-oldest, check-install, check-workflows]
    env:
      UV_TORCH_BACKEND: cpu
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: make ${{ matrix.target }}

  # The README's commands for a machine without make, with each system's own compiler and threads.
  native:
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        runner: [macos-15, windows-2025]
    env:
      QRUNTIME_REQUIRE_NATIVE: "1"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: python -m pip install --editable ".[dev]" --config-settings cmake.define.CMAKE_COMPILE_WARNING_AS_ERROR=ON
      - run: qruntime check-backend cpu
      - run: python ci/tiny_model.py
      - run: python -m pytest -q tests/platforms tests/cpu tests/checkpoints/test_atomic_saves.py
