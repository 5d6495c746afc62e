# The CUDA backend. Its checks are named check_*.py, so that plain pytest leaves them out: they need Triton,
# and whether it interprets or compiles is fixed for a whole process.
.PHONY: triton check-cuda check-cuda-all gpu-check

CUDA_ARCHS ?= 80 89 90
GPU_REPORT ?= build/gpu-check.json
# A GPU machine has its own torch, and maybe no network to set up .venv with.
GPU_PYTHON ?= python3

triton: setup
	$(PYTHON) -c "import triton" 2>/dev/null || $(PYTHON) -m pip install --quiet 'triton==3.6.0'

check-cuda: triton ## Interpret and compile the CUDA kernels; CUDA_ARCHS="100 120" compiles for others
	$(PYTHON) -m benchmarks.gpu.check --rehearse --output build/gpu-check-rehearsal.json
	TRITON_INTERPRET=1 $(PYTHON) -m pytest -q tests/cuda/check_faults.py
	QRUNTIME_CUDA_ARCHS="$(CUDA_ARCHS)" $(PYTHON) -m pytest -q tests/cuda/check_compiled.py

check-cuda-all: check-cuda
	TRITON_INTERPRET=1 $(PYTHON) -m pytest -q --full -m full tests/cuda/check_contract.py
	QRUNTIME_CUDA_ARCHS="$(CUDA_ARCHS)" $(PYTHON) -m pytest -q --full -m full tests/cuda/check_compiled.py

gpu-check: ## On a GPU machine: check and benchmark the CUDA backend, with no install and no network
	$(GPU_PYTHON) -m benchmarks.gpu.check --output $(GPU_REPORT)

ci: check-cuda
check-all: check-cuda-all
