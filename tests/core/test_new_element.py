"""A new table element is one row. This one has GGUF's IQ4 levels, which are lopsided and hold no zero."""

import copy
import pickle

import pytest
import torch

import qruntime as qr
from qruntime._quant.elements import ELEMENTS, Element

LEVELS = (-127.0, -104.0, -83.0, -65.0, -49.0, -35.0, -22.0, -10.0, 1.0, 13.0, 25.0, 38.0, 53.0, 69.0, 89.0, 113.0)


@pytest.fixture(autouse=True)
def _row(monkeypatch):
    monkeypatch.setitem(ELEMENTS, "trial4", Element("table", 4, LEVELS, group_size=32))
    monkeypatch.setenv("QRUNTIME_BACKEND", "reference")  # A tuned backend needs a case in its kernels.


def test_tensors():
    codes, scale, x = torch.randint(16, (6, 64)), torch.randn(6, 2).half(), torch.randn(3, 64)
    values = torch.tensor(LEVELS)[codes] * scale.float().repeat_interleave(32, 1)
    q = qr.QTensor.from_codes(codes, scale, "trial4")
    assert str(q.format) == "trial4-g32" and q.nbytes == 6 * (32 + 4)
    assert torch.equal(pickle.loads(pickle.dumps(q)).dequantize(), values)
    assert torch.equal(q[2:, 32:].dequantize(), values[2:, 32:]) and q[2:, 32:].format == q.format
    assert torch.equal(qr.quantize(values, "trial4", scale=scale).codes, q.codes)
    torch.testing.assert_close(qr.linear(x, q), x @ values.T, rtol=1e-4, atol=1e-2)
    with pytest.raises(ValueError, match="nvfp4, trial4"):
        qr.Format.parse("trial5")


def test_models(tmp_path):
    layer, x = torch.nn.Linear(64, 48), torch.randn(256, 8) @ torch.randn(8, 64)
    errors = []
    for options in (dict(method="round"), dict(), dict(calibration=[x])):
        qr.quantize_model(converted := copy.deepcopy(layer), "trial4", **options)
        errors.append((converted(x) - layer(x)).norm() / layer(x).norm())
    assert 0.15 > errors[0] > errors[1] > errors[2]
    qr.save(converted, tmp_path)
    assert torch.equal(qr.load_into(layer, tmp_path)(x), converted(x))
