import pytest
import torch
import transformers as tf
from torch import nn

import qruntime as qr


def mlp(hidden=48):
    return nn.ModuleDict(
        {"gate_proj": nn.Linear(32, hidden), "up_proj": nn.Linear(32, hidden), "down_proj": nn.Linear(hidden, 32)}
    )


def mlps(hidden=48):
    return nn.ModuleList(mlp(hidden) for _ in range(4))


class Block(nn.Module):
    def __init__(self, **parts):
        super().__init__()
        for name, part in parts.items():
            setattr(self, name, part)


class Choosing(Block):
    def forward(self, x):
        return self.pick(x)

    def pick(self, x):
        return self.score(x).topk(2)


BLOCKS = {
    "w_gate": (lambda: Block(w_gate=nn.Linear(32, 4), w_noise=nn.Linear(32, 4), ffns=mlps()), ["w_gate", "w_noise"]),
    "fused experts": (lambda: Block(pick=nn.Linear(32, 4), bank=qr.nn.Experts(4, 32, 16)), ["pick"]),
    "no telling name": (lambda: Choosing(score=nn.Linear(32, 4), nets=mlps()), ["score"]),
    "two layers": (
        lambda: Block(pick=nn.Sequential(nn.Linear(32, 16), nn.Linear(16, 4)), experts=mlps()),
        ["pick.1"],
    ),
    "wrapped": (lambda: Block(pick=Block(fc=nn.Linear(32, 4)), experts=Block(inner=mlps())), ["pick.fc"]),
    "numbered": (lambda: Block(pick=nn.Linear(32, 2), expert_0=mlp(), expert_1=mlp()), ["pick"]),
    "convolution": (lambda: Block(pick=nn.Conv2d(32, 4, 1), experts=mlps()), ["pick"]),
    "bare matrix": (lambda: Block(w_gate=nn.Parameter(torch.ones(32, 4)), experts=mlps()), ["w_gate"]),
    "dense": (lambda: Block(w_gate=nn.Linear(32, 48), w_up=nn.Linear(32, 48), w_down=nn.Linear(48, 32)), []),
    "shared expert": (lambda: Block(gate=nn.Linear(32, 48), down=nn.Linear(48, 32), experts=mlps()), []),
    "as wide as they are many": (lambda: Block(shared=mlp(4), experts=mlps(4)), []),
    "as many classes as layers": (lambda: Choosing(layers=mlps(), score=nn.Linear(32, 4)), []),
    "classifier": (
        lambda: tf.BertForSequenceClassification(
            tf.BertConfig(vocab_size=9, hidden_size=32, num_hidden_layers=2, num_attention_heads=2, intermediate_size=8)
        ),
        [],
    ),
}


@pytest.mark.parametrize("name", BLOCKS)
def test_a_router_is_found_by_its_role(name):
    build, routers = BLOCKS[name]
    report = qr.quantize_model(nn.Sequential(build()), "int8")
    left = [w for w in report.left if "embeddings" not in w.name]
    assert [w.name.removeprefix("0.").removesuffix(".weight") for w in left] == routers
    assert all(w.reason == "routers stay float" for w in left)
