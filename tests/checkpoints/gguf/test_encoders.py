"""BERT and its kin, under the names that the gguf package gives their tensors, and newer embedding models."""

import gguf
import numpy as np
import pytest
import torch
import transformers as tf

import qruntime as qr
from qruntime._checkpoints.opening import open_tokenizer
from tests.checkpoints.gguf import files
from tests.checkpoints.gguf.models import ENCODERS, assert_same_weights, exported, hidden_states, tiny_encoder
from tests.optimize.families import randomized

SIZES = dict(vocab_size=12, hidden_size=32, num_hidden_layers=2, num_attention_heads=2, initializer_range=0.2)
KEYS = {
    "general.architecture": "bert",
    "bert.block_count": 2,
    "bert.context_length": 16,
    "bert.embedding_length": 32,
    "bert.feed_forward_length": 64,
    "bert.attention.head_count": 2,
    "bert.attention.layer_norm_epsilon": 1e-12,
    "bert.attention.causal": False,
}
IDS = torch.tensor([[2, 5, 9, 7, 11, 3]])


def bert():
    config = tf.BertConfig(**SIZES, intermediate_size=64, max_position_embeddings=16)
    return tf.BertModel(config, add_pooling_layer=False)


def distilbert():
    return tf.DistilBertModel(tf.DistilBertConfig(**SIZES, hidden_dim=64, max_position_embeddings=16))


def reranker():
    options = dict(intermediate_size=64, max_position_embeddings=18, type_vocab_size=1, num_labels=1)
    return tf.XLMRobertaForSequenceClassification(tf.XLMRobertaConfig(**SIZES, **options))


def converted(model, file, type="F32", keys=()):
    """RoBERTa's positions start at 2, and llama.cpp's converter cuts off the rows before."""
    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, 2), {}
    for name, weight in model.named_parameters():
        name = names.get_name(name.removeprefix("roberta."), (".weight", ".bias"))
        is_float = weight.dim() == 1 or name.startswith(("position_embd", "token_types"))
        tensors[name] = files.quantized(weight[-16:] if "position" in name else weight, "F32" if is_float else type)
    types = {"tokenizer.ggml.token_type_count": getattr(model.config, "type_vocab_size", 1)}
    return files.write(file, tensors, KEYS | types | dict(keys))


@pytest.mark.parametrize("make", [bert, distilbert, reranker])
@torch.no_grad()
def test_each_comes_back_as_a_bert(make, tmp_path):
    model = randomized(make())
    found = qr.load(converted(model, tmp_path / "model.gguf"))
    torch.testing.assert_close(found(IDS)[0], model(IDS)[0])


def test_it_stays_packed_takes_the_native_path_and_can_be_saved(tmp_path):
    model = qr.load(converted(randomized(bert()), tmp_path / "model.gguf", "Q4_0"))
    assert sum(isinstance(weight, qr.QTensor) for weight in model.parameters()) == 1 + 2 * 6
    assert qr.optimize(model).path == "native"
    qr.save(model, tmp_path / "ours")
    assert_same_weights(qr.load(tmp_path / "ours"), model)


@pytest.mark.parametrize("name", ENCODERS)
def test_an_embedding_model_comes_back_with_its_pooling_and_takes_the_native_path(name, tmp_path):
    model = tiny_encoder(name, pooling_mode="mean")
    found = qr.load(exported(model, tmp_path / "model.gguf"))
    assert (type(found), found.config.pooling_mode) == (type(model), "mean")
    torch.testing.assert_close(hidden_states(found), hidden_states(model), rtol=1e-4, atol=1e-4)
    qr.quantize_model(model, "int4-g32", method="round")
    assert qr.optimize(qr.load(exported(model, tmp_path / "packed.gguf"))).path == "native"


@pytest.mark.filterwarnings("ignore:.*dense layers")
def test_dense_layers_are_written_with_the_keys_that_size_them(tmp_path):
    file = exported(tiny_encoder("embedding_gemma", pooling_mode="mean"), tmp_path / "bare.gguf")
    dense = {"dense_2.weight": np.ones((96, 64), np.float32), "dense_3.weight": np.ones((64, 96), np.float32)}
    model = qr.load(files.changed(file, tmp_path / "model.gguf", dense))
    keys = files.read(exported(model, tmp_path / "again.gguf"))[1]
    assert [keys[f"gemma-embedding.dense_{n}_feat_{side}"] for n in (2, 3) for side in ("in", "out")] == [
        64,
        96,
        96,
        64,
    ]


def test_a_classifier_that_would_be_another_is_refused(tmp_path):
    file = converted(reranker(), tmp_path / "model.gguf")
    with pytest.raises(qr.CheckpointError, match="only one of them"):
        qr.load(files.changed(file, tmp_path / "bad.gguf", {"cls.weight": None, "cls.bias": None}))
    with pytest.raises(qr.CheckpointError, match="'relu'"):
        qr.load(files.changed(file, tmp_path / "bad.gguf", keys={"bert.classifier.activation": "relu"}))


def with_vocabulary(folder, **keys):
    keys["token_type"] = np.int32([3, 2, 3, 3, *[1] * 8])
    keys |= dict(padding_token_id=0, unknown_token_id=1, bos_token_id=2, seperator_token_id=3)
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return open_tokenizer(converted(bert(), folder / "model.gguf", keys=keys))


def test_word_pieces(tmp_path):
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]
    tokens = [*special, "▁cafe", "s", "▁s", "▁fox", "es", "[", "▁[", "▁,"]
    pieces = [*special, "cafe", "##s", "s", "fox", "##es", "##[", "[", ","]
    original = tf.BertTokenizer({piece: index for index, piece in enumerate(pieces)})
    texts = "Cafés, [foxes", "s dog"
    assert dict(with_vocabulary(tmp_path, model="bert", tokens=tokens)(*texts)) == dict(original(*texts))


def test_unigrams(tmp_path):
    keys = dict(model="t5", add_space_prefix=True, remove_extra_whitespaces=True)
    keys["tokens"] = ["<pad>", "<unk>", "<s>", "</s>", "▁", "▁a", "▁ab", "a", "b", "c", "bc", "▁c"]
    keys["scores"] = np.float32([0, 0, 0, 0, -1, -2, -3, -5, -5, -5, -2, -4])
    assert with_vocabulary(tmp_path, **keys)("abc   ab", "c").input_ids == [2, 5, 10, 6, 3, 3, 11, 3]
    with pytest.raises(qr.CheckpointError, match="precompiled_charsmap is damaged"):
        with_vocabulary(tmp_path, **keys, precompiled_charsmap=np.uint8([255] * 8))
