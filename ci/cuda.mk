# The CUDA backend. Its checks are named check_*.py, so that plain pytest leaves them out: they need Triton,
# and whether it interprets or compiles is fixed for a whole process.
.PHONY: triton check-cuda check-cuda-all cuda-interpret gpu-check

OLDEST_TRITON := 3.6.0
NEWEST_TRITON := 3.9.0
OTHER_TRITONS := 3.7.1 3.8.0
CUDA_ARCHS ?= 80 89 90 gfx942 gfx950 gfx1100 gfx1201
GPU_REPORT ?= build/gpu-check.json
# A GPU machine has its own torch, and maybe no network to set up .venv with.
GPU_PYTHON ?= python3

INSTALL_TRITON = $(BIN)/uv pip install --quiet --python $(PYTHON) --no-deps
# A compiler that aborts says why on stderr, which pytest would otherwise swallow.
CUDA_PYTEST = OMP_NUM_THREADS=1 $(PYTHON) -m pytest -q -p no:cacheprovider --capture=sys
# Radeons get a process of their own: the LLVM in Triton 3.6 aborts on gfx1201 once it has compiled for gfx950.
compile_some = PYTHONPATH=build/triton-$(1) QRUNTIME_CUDA_ARCHS="$(CUDA_ARCHS)" $(CUDA_PYTEST) $(2) tests/cuda/check_compiled.py
compile = $(call compile_some,$(1),$(2) -k "not gfx1") $(if $(filter gfx1%,$(CUDA_ARCHS)),&& $(call compile_some,$(1),$(2) -k gfx1))

triton: setup
	$(PYTHON) -c "import triton" 2>/dev/null || $(INSTALL_TRITON) triton==$(OLDEST_TRITON)

.PRECIOUS: build/triton-%/.installed
build/triton-%/.installed: | setup
	$(INSTALL_TRITON) --target $(@D) triton==$*
	touch $@

cuda-interpret: triton
	$(PYTHON) -m benchmarks.gpu.check --rehearse --output build/gpu-check-rehearsal.json
	TRITON_INTERPRET=1 $(CUDA_PYTEST) tests/cuda/check_faults.py

# Such as cuda-compile-3.8.0.
cuda-compile-%: build/triton-%/.installed
	PYTHONPATH=build/triton-$* $(CUDA_PYTEST) tests/cuda/check_launches.py
	$(call compile,$*)

cuda-matrix-%: build/triton-%/.installed
	PYTHONPATH=build/triton-$* $(CUDA_PYTEST) --full -m full tests/cuda/check_launches.py
	$(call compile,$*,--full -m full)

cuda-rehearse-%: triton
	$(PYTHON) -m benchmarks.gpu.check --rehearse $* --output build/gpu-check-rehearsal-$*.json

check-cuda: triton ## Interpret, compile and launch the GPU kernels; CUDA_ARCHS="100 120" compiles for others
	$(call side_by_side,cuda-interpret cuda-compile-$(OLDEST_TRITON),cuda-compile-$(NEWEST_TRITON))

check-cuda-all: check-cuda
	$(MAKE) $(OTHER_TRITONS:%=cuda-compile-%) cuda-rehearse-80 cuda-rehearse-gfx942
	TRITON_INTERPRET=1 $(CUDA_PYTEST) --full -m full tests/cuda/check_contract.py tests/cuda/check_program.py
	$(call side_by_side,cuda-matrix-$(OLDEST_TRITON),cuda-matrix-$(NEWEST_TRITON))

gpu-check: ## On a GPU machine: check and benchmark the CUDA backend, with no install and no network
	$(GPU_PYTHON) -m benchmarks.gpu.check --output $(GPU_REPORT)

# One GPU of each kind, to stay well within CI's half hour.
ci: export CUDA_ARCHS = 90 gfx942 gfx1201
check-all: check-cuda-all
