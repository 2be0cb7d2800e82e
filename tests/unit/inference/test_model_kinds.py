"""A model's kind from its files, and how images bound chunks and prefix keys."""

import pytest

from inference.backend.base.model_kinds import kind_of
from inference.core.request import PlacedMedia, chunk_end
from inference.prefix_cache.index import key_of, shared_length

QWEN = {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]}
GEMMA = {"model_type": "gemma3", "vision_config": {"hidden_size": 8}}
CLASSIFIER = {"model_type": "bert", "architectures": ["BertForSequenceClassification"]}


@pytest.mark.parametrize(
    ("config", "files", "name", "kind"),
    [
        (QWEN, [], "rerank-lab/Qwen3-0.6B", "text"),
        (QWEN, [], "Qwen/Qwen3-Reranker-0.6B", "rerank"),
        (QWEN, ["modules.json", "1_LogitScore/config.json"], "", "rerank"),
        (QWEN, ["modules.json"], "", "embedding"),
        ({"model_type": "bert"}, [], "", "embedding"),
        (CLASSIFIER, ["modules.json"], "", "rerank"),
        (GEMMA, ["preprocessor_config.json"], "", "vision"),
        (GEMMA, [], "", "text"),
        ({"model_type": "glm"}, [], "", "text"),
        ({"model_type": "whisper"}, ["preprocessor_config.json"], "", "transcription"),
        ({"model_type": "qwen3_tts"}, [], "", "speech"),
        ({"nb_erb": 32, "nb_df": 96}, [], "", "audio"),
        ({"istftnet": {}, "plbert": {}}, [], "", "speech"),
        ({"lfm": {}, "depthformer": {}}, [], "", "dialogue"),
        ({"model_type": "qwen2", "architectures": ["MiMoAudioModel"]}, [], "", "dialogue"),
        ({}, [], "", "text"),
    ],
)
def test_kind_of(config, files, name, kind):
    assert kind_of(config, files, name) == kind


def test_a_chunk_does_not_end_inside_an_image():
    images = [PlacedMedia(None, "ab", 2, 6), PlacedMedia(None, "cd", 8, 9000)]
    assert [chunk_end(images, end) for end in (2, 3, 6, 7, 100)] == [2, 6, 6, 7, 100]


def test_prefix_keys_diverge_where_images_differ():
    first, second = (key_of([5, 9, 9, 7], [PlacedMedia(None, d, 1, 3)]) for d in ("ab", "cd"))
    assert shared_length(first, second) == 1
