.PHONY: check-install

check-install: ## Install HEAD as a wheel, an sdist, from git and with no compiler, and run each (slow; not in CI)
	python3 ci/check_install.py
