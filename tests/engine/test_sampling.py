import collections

import pytest
import torch
import transformers as tf

from qruntime._engine.sampling import Penalties, Sampler, TopP
from tests.engine.engines import optimized


def test_tokens_are_drawn_from_the_distribution():
    config = tf.GenerationConfig(do_sample=True, temperature=0.5, top_k=3)
    sampler, logits, draws = (
        Sampler(optimized("llama"), config, [3], 9, seed=0),
        torch.tensor([[0, -1, 0.5, 0.2]]),
        2000,
    )
    counts = collections.Counter(sampler.choose(logits) for _ in range(draws))
    for token, chance in zip((0, 2, 3), torch.tensor([0, 1, 0.4]).softmax(0).tolist(), strict=True):
        assert abs(counts.pop(token) - draws * chance) < 4 * (draws * chance * (1 - chance)) ** 0.5
    assert not counts


@pytest.mark.parametrize("mass", [0.0, 0.3, 0.9, 0.999])
def test_top_p_keeps_the_tokens_that_transformers_keeps(mass):
    for scale in (0.1, 1, 8):
        scores = scale * torch.randn(1, 500)
        assert torch.equal(TopP(mass)(None, scores), tf.TopPLogitsWarper(mass)(None, scores))


def test_penalties_count_only_the_answer():
    penalties = Penalties(2, presence=1.0, frequency=0.25, bias={3: 5.0})
    assert penalties(torch.tensor([[0, 0]]), torch.zeros(1, 4)).tolist() == [[0, 0, 0, 5]]
    assert penalties(torch.tensor([[0, 0, 1, 2, 1]]), torch.zeros(1, 4)).tolist() == [[0, -1.5, -1.25, 5]]
