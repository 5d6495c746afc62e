import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import qruntime as qr
from qruntime._dispatch import registry

X = torch.linspace(-1, 1, 3 * 64).view(3, 64)
W = torch.linspace(-1, 2, 16 * 64).view(16, 64).sin()


def layout_of(q):
    return q._contents.packed.encoding.layout


def calls(name):
    return sum(kernel.calls for kernel in registry.get_backend(name).kernels)


def remove_the_cpu_backend():
    """Leave the plugin under test as the only one for its device."""
    del registry.installed_backends()["cpu"]


def test_the_higher_priority_runs_and_owns_the_packing(install_backend):
    install_backend("a_low", priority=1, layouts="[Flipped('low')]")
    install_backend("b_high", priority=2, layouts="[Flipped('high')]")
    q = qr.quantize(W, "int8")
    assert layout_of(q) == "high" and qr.explain(X, q).backend == "b_high"
    torch.testing.assert_close(qr.linear(X, q), X @ q.dequantize().T)
    assert (calls("b_high"), calls("a_low")) == (1, 0)


def test_a_backend_that_declines_a_weight_does_not_pack_it(install_backend):
    install_backend("low", priority=1, layouts="[Flipped('low')]")
    install_backend("high", priority=2, layouts="[Flipped('high')]", kernels="[Linear('fussy', 'not today')]")
    q = qr.quantize(W, "int8")
    explanation = qr.explain(X, q)
    assert layout_of(q) == "low"
    assert (explanation.backend, explanation.kernel) == ("low", "plain")
    assert explanation.declined == {"high.fussy": "not today"}
    assert "high.fussy declined: not today" in str(explanation)


def test_a_backend_with_only_int8_inputs_owns_its_weights(install):
    install(
        "w8a8",
        """
        class OnlyInt8(Linear):
            def why_not(self, problem):
                return None if problem.input_format else "the input must be quantized"

        @hookimpl
        def qruntime_backend():
            options = {"kernels": [OnlyInt8()], "layouts": [Flipped()], "priority": 1}
            return Backend("w8a8", api_version=1, device_type="cpu", **options)
        """,
    )
    assert layout_of(qr.quantize(W, "int8")) == "flipped"


def test_a_weight_packed_by_one_backend_runs_on_another(install_backend):
    install_backend("owner", priority=1, layouts="[Flipped()]")
    q = qr.quantize(W, "int8")
    with qr.use_backend("reference"):
        assert layout_of(qr.quantize(W, "int8")) == "flipped"
        on_reference = qr.linear(X, q)
    assert calls("owner") == 0
    torch.testing.assert_close(qr.linear(X, q), on_reference)
    assert b"flipped" not in pickle.dumps(q)


def test_an_input_format_with_no_kernel_is_rounded_for_the_float_kernel(install_backend):
    install_backend("floats", priority=1)
    q = qr.quantize(W, "int8")
    explanation = qr.explain(X, q, input_format="int8-g32")
    assert explanation.backend == "floats" and explanation.rounds_input
    expected = qr.quantize(X, "int8-g32").dequantize() @ q.dequantize().T
    torch.testing.assert_close(qr.linear(X, q, input_format="int8-g32"), expected)
    assert calls("floats") == 1


def test_use_backend_is_per_thread_and_nests(install_backend):
    install_backend("first", priority=2)
    install_backend("second", priority=1)
    q = qr.quantize(W, "int8")
    with qr.use_backend("second"), ThreadPoolExecutor(1) as pool:
        pool.submit(qr.linear, X, q).result()
        assert (calls("first"), calls("second")) == (1, 0)
        with pytest.raises(KeyError), qr.use_backend("reference"):
            assert qr.explain(X, q).backend == "reference"
            raise KeyError
        qr.linear(X, q)
        assert (calls("first"), calls("second")) == (1, 1)
    qr.linear(X, q)
    assert (calls("first"), calls("second")) == (2, 1)


def test_the_environment_forces_a_backend_and_use_backend_overrides_it(install_backend, monkeypatch):
    install_backend("modest", priority=-1, layouts="[Flipped()]")
    monkeypatch.setenv("QRUNTIME_BACKEND", "modest")
    q = qr.quantize(W, "int8")
    qr.linear(X, q)
    assert calls("modest") == 1 and layout_of(q) == "flipped"
    with qr.use_backend("reference"):
        assert qr.explain(X, q).backend == "reference"
    with pytest.raises(qr.BackendError, match="only int8 weights"):
        qr.linear(X, qr.quantize(W, "int4"))


def test_an_unknown_name_lists_the_installed_ones(install, monkeypatch):
    with pytest.raises(qr.BackendError, match=r"no backend named 'tpu'; installed: .*reference"), qr.use_backend("tpu"):
        pass
    monkeypatch.setenv("QRUNTIME_BACKEND", "tpu")
    with pytest.raises(qr.BackendError, match="QRUNTIME_BACKEND: there is no backend named 'tpu'"):
        qr.quantize(W, "int8")


def test_a_forced_backend_raises_where_it_declines_but_not_where_it_offers_nothing(install_backend):
    install_backend("narrow")
    install_backend("elsewhere", device_type="'xpu'")
    with qr.use_backend("narrow"):
        q = qr.quantize(W, "int4")
        with pytest.raises(qr.BackendError, match=r"'narrow' cannot run linear for int4.*only int8 weights"):
            qr.linear(X, q)
    with qr.use_backend("elsewhere"), pytest.raises(qr.BackendError, match="runs on xpu, but the tensors are on cpu"):
        qr.linear(X, q)


def test_one_fallback_warning_for_each_cause(install):
    install(
        "picky",
        """
        class Picky(Linear):
            def why_not(self, problem):
                return f"no {problem.format.element}"

        @hookimpl
        def qruntime_backend():
            return Backend("picky", api_version=1, device_type="cpu", kernels=[Picky()])
        """,
    )
    remove_the_cpu_backend()
    weights = [qr.quantize(W[:rows], format) for format in ("int4", "int4-g32", "int3") for rows in (8, 16)]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert qr.explain(X, weights[0]).backend == "reference" and not caught
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(lambda q: qr.linear(X, q), weights * 3))
        qr.grouped_gemm(X, qr.quantize(W[None], "int2"), group_list=torch.tensor([3]))  # Not offered, so silent.
    assert [warning.category for warning in caught] == [qr.FallbackWarning] * 2
    assert sorted(str(warning.message).split(": ")[-1] for warning in caught) == ["no int3", "no int4"]
    torch.testing.assert_close(results[0], X @ weights[0].dequantize().T)


def test_a_fallback_made_an_error_stops_every_call(install_backend):
    install_backend("narrow")
    remove_the_cpu_backend()
    q = qr.quantize(W, "int4")
    for _ in range(2):
        with warnings.catch_warnings(action="error"), pytest.raises(qr.FallbackWarning):
            qr.linear(X, q)


def test_an_unavailable_backend_gives_its_reason_in_the_warning(install):
    install("lost", "@hookimpl\ndef qruntime_backend():\n    return Unavailable('lost', 'unbuilt', device_type='cpu')")
    remove_the_cpu_backend()
    q = qr.quantize(W, "int8")
    with pytest.warns(qr.FallbackWarning, match="lost: unbuilt"):
        qr.linear(X, q)
