#!/usr/bin/env bash
# Everything that must pass before a change lands: `make test`, the linters, and each backend's checks.
set -euo pipefail
cd "$(dirname "$0")/.."
make ci
