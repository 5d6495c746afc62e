.PHONY: check-install check-pins

PLATFORMS := x86_64-manylinux_2_28 aarch64-manylinux_2_28 aarch64-apple-darwin x86_64-pc-windows-msvc

check-install: ## Install HEAD as a wheel, an sdist, from git and with no compiler, and run each (slow; not in CI)
	python3 ci/check_install.py

# A torch that is already installed, or a CPU build of it, hides conflicts that a newcomer's install would meet.
# torch's own macOS wheels need macOS 14.
check-pins: setup ## Resolve what `make setup` installs, from the index alone, for each platform
	for platform in $(PLATFORMS); do \
	  MACOSX_DEPLOYMENT_TARGET=14.0 $(BIN)/uv pip compile --quiet --no-config --python-version 3.11 \
	    --python-platform $$platform --extra dev --constraint constraints.txt pyproject.toml >/dev/null || exit; \
	done
