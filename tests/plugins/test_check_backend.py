import json

import pytest

from qruntime._cli.main import main

FAULTS = {
    "drops the bias": ("run(x, w, None, scale)", "values are wrong"),
    "one element is off": ("run(x, w, bias, scale).index_put_((ZERO, ZERO), ONE.to(problem.out_dtype))", "1 of "),
    "wrong dtype": ("run(x, w, bias, scale).double()", "result, got torch.float64"),
    "writes to its input": ("(run(x, w, bias, scale), x.mul_(2))[0]", "other bits the second time"),
    "raises": ("1 / 0", "ZeroDivisionError"),
}
ONLY_INT8_LINEAR = ["--op", "linear", "--element", "int8"]


def test_the_table_has_each_op_and_element(install_backend, capsys):
    install_backend("narrow")
    assert main(["check-backend", "narrow", "--element", "int8", "--element", "NF4"]) == 0
    header, int8, nf4, *_, total = capsys.readouterr().out.splitlines()
    assert header.split() == [
        "weights",
        "quantize",
        "dequantize",
        "linear",
        "grouped_gemm",
        "moe",
        "quant_gmm",
        "program",
        "conv",
    ]
    assert int8.startswith("int8") and int8.count("passed") == 1
    assert nf4.split() == ["nf4", *["declined"] * 5, "-", "-", "-"]
    assert total.endswith(" 0 failed")


@pytest.mark.parametrize(("expression", "symptom"), FAULTS.values(), ids=FAULTS)
def test_a_wrong_kernel_fails(install, capsys, expression, symptom):
    install(
        "wrong",
        f"""
        ZERO, ONE = torch.tensor(0), torch.tensor(1000.0)

        class Wrong(Linear):
            def bind(self, problem):
                run = super().bind(problem)
                return lambda x, w, bias, scale: {expression}

        @hookimpl
        def qruntime_backend():
            return Backend("wrong", api_version=1, device_type="cpu", kernels=[Wrong()])
        """,
    )
    assert main(["check-backend", "wrong", *ONLY_INT8_LINEAR]) == 1
    output = capsys.readouterr().out
    assert "FAILED" in output and symptom in output


def test_a_layout_that_loses_bits_fails(install, capsys):
    install(
        "lossy",
        """
        class Lossy(Flipped):
            def pack(self, packed):
                codes, scale = super().pack(packed)
                return codes.clamp(min=-127), scale

        @hookimpl
        def qruntime_backend():
            return Backend("lossy", api_version=1, device_type="cpu", kernels=[Linear()], layouts=[Lossy()])
        """,
    )
    assert main(["check-backend", "lossy", *ONLY_INT8_LINEAR]) == 1
    assert "packing and unpacking changed the codes" in capsys.readouterr().out


def test_a_backend_that_declines_everything_has_not_passed(install_backend, capsys):
    install_backend("idle", kernels="[Linear(reason='never')]")
    assert main(["check-backend", "idle", *ONLY_INT8_LINEAR, "--json"]) == 1
    result = json.loads(capsys.readouterr().out)
    assert (result["passed"], result["failed"]) == (0, 0) and result["declined"] == len(result["cases"]) > 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["tpu"], "no backend named 'tpu'"),
        (["narrow", "--device", "meta"], "runs on cpu, not on meta"),
        (["narrow", "--element", "int9"], "unknown element"),
        (["misspelt"], "for the op 'liner'"),
    ],
)
def test_bad_arguments_give_one_line(install_backend, capsys, arguments, cause):
    install_backend("narrow")
    install_backend("misspelt", kernels="[type('Misspelt', (Linear,), {'op': 'liner'})()]")
    assert main(["check-backend", *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
