"""Encoders, and models that read images."""

import base64
import io
import json
import socket

import openai
import pytest
import torch
import torch.nn.functional as F
import transformers as tf
from PIL import Image

import qruntime as qr
from qruntime._checkpoints.pooling import read_pooling
from qruntime._cli.main import main
from qruntime._server import images
from qruntime._server.embeddings import Embedder
from tests.checkpoints.gguf.models import tiny_encoder
from tests.checkpoints.gguf.models import tokenizer as gguf_tokenizer
from tests.optimize.families import SIZES
from tests.server.servers import byte_tokenizer, saved, serving

ENCODER = dict(hidden_size=64, intermediate_size=96, num_hidden_layers=1, num_attention_heads=4)
PARTS = (
    "{% for m in messages %}{% for p in m.content %}{{ '<image>' if p.type == 'image' else p.text }}{% endfor %}"
    ";{% endfor %}"
)


def write_pooling(folder, **config):
    (folder / "1_Pooling").mkdir(exist_ok=True)
    (folder / "1_Pooling/config.json").write_text(json.dumps(config))


def test_embeddings(tmp_path):
    saved(tmp_path, tf.BertModel(tf.BertConfig(vocab_size=257, max_position_embeddings=32, **ENCODER)))
    write_pooling(tmp_path, pooling_mode_cls_token=True, pooling_mode_mean_tokens=False)
    texts, tokenizer, model = ["short", "a text that is longer", "a"], byte_tokenizer(), qr.load(tmp_path)
    right = torch.stack([model(torch.tensor([tokenizer(text).input_ids]))[0][0, 0].detach() for text in texts])
    with serving(tmp_path) as served:

        def embed(given, **options):
            response = served.client.embeddings.create(model=served.name, input=given, **options)
            return torch.tensor([each.embedding for each in response.data])

        # Inputs are rounded to int8, and the two paths may round one differently.
        torch.testing.assert_close(embed(texts), F.normalize(right), atol=2**-7, rtol=0)
        short = embed(tokenizer("short").input_ids, encoding_format="float", dimensions=8)
        torch.testing.assert_close(short, F.normalize(embed(texts)[:1, :8]))
        assert len(embed("a" * 32)) == 1
        for bad in ("a" * 33, "", [[257]]):
            with pytest.raises(openai.BadRequestError):
                embed(bad)
        with pytest.raises(openai.BadRequestError, match="writes no text"):
            served.chat()


def test_roberta_embeds_as_many_tokens_as_it_has_positions_for():
    model = tf.RobertaModel(tf.RobertaConfig(vocab_size=257, max_position_embeddings=34, **ENCODER)).eval()
    embedder = Embedder(model, byte_tokenizer(), "mean")
    assert embedder.context == 32 and embedder.embed([[5] * 32]).shape == (1, 64)


@pytest.mark.parametrize("output", ["folder", "model.gguf"])
def test_a_quantized_copy_is_served_with_the_pooling_of_its_source(output, tmp_path):
    model, source = tiny_encoder("modernbert"), tmp_path / "source"
    qr.save(model, source, tokenizer=gguf_tokenizer())
    write_pooling(source, pooling_mode="lasttoken")
    assert main(["quantize", str(source), "--scheme", "w8a16", "-o", str(tmp_path / output)]) == 0
    with serving(tmp_path / output) as served:
        (found,) = served.client.embeddings.create(model=served.name, input=[[5, 9, 7, 11]]).data
    right = model(torch.tensor([[5, 9, 7, 11]])).last_hidden_state[0]
    last, mean = (F.cosine_similarity(torch.tensor(found.embedding), each, 0) for each in (right[-1], right.mean(0)))
    assert last > 0.99 > mean


def test_a_pooling_that_cannot_be_followed_is_refused(tmp_path):
    assert read_pooling(str(tmp_path), tmp_path) is None
    write_pooling(tmp_path, pooling_mode="lasttoken")
    assert read_pooling(str(tmp_path), tmp_path) == "lasttoken"
    write_pooling(tmp_path, pooling_mode_weightedmean_tokens=True)
    with pytest.raises(qr.CheckpointError, match="weightedmean"):
        read_pooling(str(tmp_path), tmp_path)
    (tmp_path / "modules.json").write_text('[{"type": "sentence_transformers.models.Dense"}]')
    with pytest.raises(qr.CheckpointError, match="Dense"):
        read_pooling(str(tmp_path), tmp_path)


def data_url(image):
    image.save(data := io.BytesIO(), "PNG")
    return "data:image/png;base64," + base64.b64encode(data.getvalue()).decode()


def test_images_come_from_data_urls_and_from_nowhere_else(tmp_path, monkeypatch):
    vision = tf.CLIPVisionConfig(image_size=16, patch_size=8, **ENCODER)
    config = tf.LlavaConfig(
        vision_config=vision,
        text_config=tf.LlamaConfig(**SIZES | dict(vocab_size=288)),
        image_token_index=257,
        vision_feature_layer=-1,
    )
    tokenizer = byte_tokenizer(PARTS, ["<image>"])
    saved(tmp_path, tf.LlavaForConditionalGeneration(config), tokenizer)
    resizer = tf.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)
    strategy = dict(vision_feature_select_strategy="default", num_additional_image_tokens=1)
    (processor := tf.LlavaProcessor(resizer, tokenizer, 8, chat_template=PARTS, **strategy)).save_pretrained(tmp_path)
    red, blue = (Image.new("RGB", (20, 30), colour) for colour in ("red", "blue"))
    qr.optimize(model := qr.load(tmp_path))
    with torch.no_grad():
        right = model(**processor(text="<image>What?;", images=red, return_tensors="pt")).logits[0, -1].log_softmax(0)
    with serving(tmp_path) as served, socket.create_server(("127.0.0.1", 0)) as bait:

        def ask(url):
            parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}]
            return served.chat(parts, logprobs=True, max_tokens=3).choices[0].logprobs.content[0].logprob

        assert ask(data_url(red)) == pytest.approx(right.max().item(), abs=1e-5) != ask(data_url(blue))
        assert served.chat("No image").usage.prompt_tokens == 9 and served.metric("cache_bytes") > 0
        red.save(file := tmp_path / "red.png")
        for url in (f"http://127.0.0.1:{bait.getsockname()[1]}/red.png", str(file), file.as_uri()):
            with pytest.raises(openai.BadRequestError, match="must be a base64 data URL"):
                ask(url)
        bait.setblocking(False)
        with pytest.raises(BlockingIOError):
            bait.accept()
        with pytest.raises(openai.BadRequestError, match="damaged"):
            ask(data_url(red)[:60])
        with pytest.raises(openai.BadRequestError, match="times as long"):
            ask(data_url(Image.new("RGB", (1, 101))))
        monkeypatch.setattr(images, "MAX_PIXELS", 599)
        with pytest.raises(openai.BadRequestError, match="pixels"):
            ask(data_url(red))
