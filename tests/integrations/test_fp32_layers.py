"""T5 computes its `wo` layers in fp32 even in an fp16 model, since their results overflow fp16."""

import copy

import pytest
import torch
import transformers as tf

import qruntime as qr
from qruntime.integrations.transformers import QRuntimeConfig
from tests.checkpoints.helpers import output

T5 = tf.T5ForConditionalGeneration
HALF = dict(dtype=torch.float16)


@pytest.fixture
def t5(tmp_path):
    sizes = dict(vocab_size=96, d_model=64, d_kv=16, d_ff=128, num_layers=2, num_heads=4)
    model = T5(tf.T5Config(**sizes, feed_forward_proj="gated-gelu", decoder_start_token_id=0)).eval()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight *= 30 if ".wi_" in name else 1000 if ".wo." in name else 1
    model.save_pretrained(tmp_path / "float")
    return model, dict(input_ids=torch.randint(2, 96, (4, 12)), decoder_input_ids=torch.randint(2, 96, (4, 12)))


def assert_close(model, reference, inputs, bound):
    assert {w.dtype for name, w in model.named_parameters() if ".wo." in name} == {torch.float32}
    assert {w.dtype for name, w in model.named_parameters() if ".wo." not in name} == {torch.float16}
    right = output(reference, inputs)
    assert (output(model, inputs) - right).norm() < bound * right.norm()


def test_every_way_of_loading(t5, tmp_path):
    reference, inputs = t5
    qr.quantize_model(quantized := copy.deepcopy(reference), "w8a16")
    qr.save(quantized, tmp_path / "saved")
    for model in (
        T5.from_pretrained(tmp_path / "float", quantization_config=QRuntimeConfig("w8a16"), **HALF),
        T5.from_pretrained(tmp_path / "float", quantization_config=QRuntimeConfig("w8a16", method="round"), **HALF),
        T5.from_pretrained(tmp_path / "saved", **HALF),
        qr.load(tmp_path / "saved", **HALF),
    ):
        assert_close(model, reference, inputs, 0.1)


@pytest.mark.parametrize("is_calibrated", [False, True])
def test_watching_the_inputs_does_not_overflow(is_calibrated, t5, tmp_path):
    reference, inputs = t5
    model = qr.load(tmp_path / "float", **HALF)
    report = qr.quantize_model(model, "uint6-g32", calibration=[inputs] if is_calibrated else None)
    assert all("read more than the previous block" in note for note in report.notes)
    assert_close(model, reference, inputs, 0.2)
