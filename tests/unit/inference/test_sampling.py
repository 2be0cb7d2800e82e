"""Sampling parameters and penalties give the distributions that they name."""

from collections import Counter

import mlx.core as mx
import pytest

from inference.backend.sampling.sampler import Sampler, sample
from inference.core.request import EngineRequest, SamplingParams

PROBABILITIES = [0.5, 0.3, 0.15, 0.05]
DRAWS = 3000


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, PROBABILITIES),
        ({"temperature": 0}, [1, 0, 0, 0]),
        ({"temperature": 0.5}, [probability**2 for probability in PROBABILITIES]),
        ({"top_k": 2}, [0.5, 0.3, 0, 0]),
        ({"top_k": 99}, PROBABILITIES),
        ({"top_p": 0.9}, [0.5, 0.3, 0.15, 0]),
        ({"top_p": 0}, [1, 0, 0, 0]),
        ({"top_k": 2, "top_p": 0.6}, [1, 0, 0, 0]),
        ({"min_p": 0.5}, [0.5, 0.3, 0, 0]),
        ({"logit_bias": {0: -100}}, [0, 0.3, 0.15, 0.05]),
    ],
)
def test_tokens_follow_the_distribution_asked_for(on_mlx, settings, weights):
    def draw():
        sampler = Sampler(EngineRequest((0,), 1, SamplingParams(**settings)), 4)
        return sample(
            mx.log(mx.array([PROBABILITIES] * DRAWS)), [sampler] * DRAWS, range(DRAWS)
        ).tolist()

    counts = Counter(on_mlx(draw))
    assert set(counts) == {token for token, weight in enumerate(weights) if weight}
    shares = [counts[token] / DRAWS for token in range(4)]
    assert shares == pytest.approx([weight / sum(weights) for weight in weights], abs=0.03)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"repetition_penalty": 2}, [2, -8, 2, 4]),
        ({"repetition_penalty": 2, "repetition_window": 3}, [4, -8, 2, 4]),
        ({"repetition_penalty": 2, "repetition_window": 0}, [4, -4, 4, 4]),
        ({"presence_penalty": 1}, [4, -5, 3, 4]),
        ({"frequency_penalty": 1}, [4, -5, 2, 4]),
    ],
)
def test_penalties(on_mlx, settings, expected):
    def adjusted():
        sampler = Sampler(EngineRequest((0,), 9, SamplingParams(**settings), reply=(1, 2)), 4)
        sampler.accept(mx.array([2]), 0)
        return sampler.adjust(mx.array([4.0, -4, 4, 4])).tolist()

    assert on_mlx(adjusted) == expected
