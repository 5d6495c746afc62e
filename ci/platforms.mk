# Other systems, and other versions of what we need. None of these needs .venv.
.PHONY: check-windows check-macos check-oldest check-newest check-workflows

check-windows: ## Cross-build for Windows, and run the kernels and the package under wine (slow; not in .ci/run)
	ci/windows/check.sh $(ROUNDS)

check-macos: ## Cross-build for macOS on Arm and x86-64, with Clang and libc++ (slow; not in .ci/run)
	ci/check_macos.sh

check-oldest: ## Install the oldest versions that we allow, and run the contract suite, a save and load, and the demo
	ci/check_versions.sh oldest

check-newest: ## Run the tests on Python 3.13, with the newest torch and transformers
	ci/check_versions.sh newest

check-workflows: ## Lint the GitHub workflows with actionlint
	bash -ec 'source ci/needs.sh; need_conda build/actionlint actionlint shellcheck; PATH=build/actionlint/bin:$$PATH actionlint'
