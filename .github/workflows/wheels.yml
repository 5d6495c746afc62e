name: Wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: pipx run --spec 'cibuildwheel[uv]>=3,<5' cibuildwheel --config-file cibuildwheel.toml
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ runner.arch }}
          path: wheelhouse/*.whl
