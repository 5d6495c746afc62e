.PHONY: check-cpu-kernels check-cpu-kernels-full bench-cpu

ROUNDS ?= 60

check-cpu-kernels: ## Run the C++ kernels alone: under sanitizers, with emulated AVX-512 and VNNI, and on emulated Arm
	ci/cpu_check.sh sanitized $(ROUNDS)
	ci/cpu_check.sh threads $(ROUNDS)
	ci/cpu_check.sh emulated $(ROUNDS)
	ci/cpu_check.sh arm $(ROUNDS)

check-cpu-kernels-full:
	EVERY_ISA=1 $(MAKE) check-cpu-kernels ROUNDS=600

bench-cpu: setup ## Time the CPU kernels beside their peers (which need the bench extra)
	for name in targets shapes moe_scaling overhead rotation conversion; do $(PYTHON) benchmarks/kernels/$$name.py || exit; done

check-all: check-cpu-kernels-full
