.PHONY: support-table

support-table: setup ## Rewrite the support tables in docs/backends.md from the kernels
	$(PYTHON) ci/support_table.py
