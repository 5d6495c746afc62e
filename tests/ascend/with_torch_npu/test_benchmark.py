import pytest

from benchmarks.npu import matmuls
from tests.ascend.lowering import lower, node_types

TINY = matmuls.Sizes(
    rows=(3,), matrix=(16, 128), matrices=2, experts=4, top_k=2, hidden=128, intermediate=128, blocks=1, repeats=1
)


def test_the_benchmark_runs_on_the_cpu_models(calls):
    results = list(matmuls.measure("cpu", TINY, {"eager": lambda step: step}))
    assert len(results) == 10 and all(result.error < matmuls.MAX_ERROR for result in results)


@pytest.mark.full
def test_the_benchmarks_steps_lower(on_meta):
    for case, x, *steps in matmuls._cases("meta", TINY):
        for step in steps:
            assert any("matmul" in name.lower() for name in node_types(lower(step, x))), case
