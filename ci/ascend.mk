.PHONY: check-ascend check-ascend-full npu-check

# pytest's log capture would switch on torch's compile tracing, which is slow.
ASCEND_TESTS = $(PYTHON) ci/ascend_without_npu.py -m pytest -q -p no:logging tests/ascend/with_torch_npu
# The interpreter in which torch_npu already works. Nothing is installed into it.
NPU_PYTHON ?= python3
NPU_FOLDER := build/npu-check

check-all: check-ascend-full

check-ascend: setup ## Check the Ascend backend's calls and graphs against the real torch-npu, with no NPU
	$(ASCEND_TESTS)

check-ascend-full: setup
	$(ASCEND_TESTS) --full

npu-check: ## On an Ascend NPU: time whole models, run the contract suite, and time the matmuls
	$(NPU_PYTHON) -c "import torch, torch_npu; print(torch.npu.get_device_name(0), 'torch-npu', torch_npu.__version__)"
	rm -rf $(NPU_FOLDER)
	QRUNTIME_REQUIRE_NATIVE=0 $(NPU_PYTHON) -m pip install -q --no-deps --target $(NPU_FOLDER) . pluggy safetensors tqdm
	export PYTHONPATH=$(NPU_FOLDER):$$PYTHONPATH; \
	$(NPU_PYTHON) -m benchmarks.decoding npu w4a16 w8a8; models=$$?; \
	$(NPU_PYTHON) $(NPU_FOLDER)/bin/qruntime check-backend ascend --full; suite=$$?; \
	$(NPU_PYTHON) benchmarks/npu/matmuls.py && exit $$((models || suite))
