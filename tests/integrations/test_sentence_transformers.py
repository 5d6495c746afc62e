import copy

import pytest
import torch
import transformers as tf
from torch import nn

import qruntime as qr
from tests.checkpoints.gguf.models import TEXT, VOCABULARY, tokenizer


def test_calibration_looks_into_a_tokenizers_output():
    class TakesFeatures(nn.Linear):
        def forward(self, features):
            return super().forward(features["x"])

    features = tf.BatchEncoding({"x": torch.randn(64, 32), "modality": "text"})
    for sample in (features, (features,)):
        assert qr.quantize_model(TakesFeatures(32, 8), "w8a8", calibration=[sample]).distance is not None


@pytest.mark.full
def test_a_quantized_dense_module_is_saved(tmp_path):
    st = pytest.importorskip("sentence_transformers", reason="sentence-transformers is no dependency")
    from sentence_transformers.sentence_transformer.modules import Dense

    sizes = dict(hidden_size=64, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2)
    tf.BertModel(tf.BertConfig(vocab_size=VOCABULARY, **sizes)).save_pretrained(tmp_path / "float")
    (own := copy.deepcopy(tokenizer())).pad_token = "<unk>"
    own.save_pretrained(tmp_path / "float")
    model = st.SentenceTransformer(str(tmp_path / "float"), device="cpu")
    model.append(Dense(64, 32))
    qr.quantize_model(model, "w8a16", calibration=[model.preprocess([TEXT])])
    model.save(str(tmp_path / "out"), create_model_card=False)
    loaded = st.SentenceTransformer(str(tmp_path / "out"), device="cpu")
    assert isinstance(model[-1].linear.weight, qr.QTensor)
    torch.testing.assert_close(loaded.encode([TEXT]), model.encode([TEXT]), atol=1e-3, rtol=0)
