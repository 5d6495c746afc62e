import pytest
import torch

from qruntime._engine.sampling import Sampler
from tests.server.servers import END, byte_tokenizer, saved, serving


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("served"))


@pytest.fixture(scope="module")
def served(folder):
    with serving(folder) as served:
        yield served


@pytest.fixture
def script(monkeypatch):
    """Has the next answer that samples be this text. A model with random weights neither reasons nor calls tools."""

    choose = Sampler.choose

    def script(text):
        tokens = iter([*byte_tokenizer()(text).input_ids, END])

        def forced(sampler, logits):
            return choose(sampler, logits.index_fill(1, torch.tensor(next(tokens)), 1e4))

        monkeypatch.setattr(Sampler, "choose", forced)
        return dict(temperature=1, max_tokens=300)

    return script
