"""Which folders are adapters, and which base each names."""

import pytest

from inference.core.adapters import AdapterRevision
from inference.core.failures import Failure
from inference.core.request import EngineRequest
from node.cluster.load import PromptDigest
from node.models.adapter_files import base_of
from node.models.storage.files import weight_files

CONFIG, MLX, PEFT = "adapter_config.json", "adapters.safetensors", "adapter_model.safetensors"


@pytest.mark.parametrize(
    ("names", "weights"),
    [
        pytest.param({CONFIG, MLX, f"0000100_{MLX}"}, MLX, id="with an earlier checkpoint"),
        pytest.param({CONFIG, PEFT, "config.json"}, PEFT, id="with its base's config"),
        pytest.param(
            {CONFIG, PEFT, "config.json", "model.safetensors"}, "model.safetensors", id="merged"
        ),
    ],
)
def test_the_weights_of_a_folder(names, weights):
    assert weight_files("a", names, None) == [weights]


@pytest.mark.parametrize(
    ("config", "base"),
    [
        ({"model": "org/Qwen"}, "org/qwen"),
        ({"model": "/home/me/models/org/qwen/"}, "org/qwen"),
        ({"model": "./qwen"}, "qwen"),
        ({"model": "/cache/models--other--llama/snapshots/0a1b"}, "other/llama"),
        ({"base_model_name_or_path": "other/llama"}, "other/llama"),
    ],
)
def test_the_base_that_an_adapter_names(config, base):
    assert base_of("a", config, ["org/qwen", "qwen"]) == base


@pytest.mark.parametrize("config", [{}, {"model": 3}, {"model": "/home/me/gone"}])
def test_a_base_that_cannot_be_found_is_a_400(config):
    with pytest.raises(Failure, match="Give the base's id") as refused:
        base_of("a", config, ["qwen"])
    assert refused.value.kind.status == 400


def test_routing_tells_adapters_and_their_revisions_apart():
    adapters = None, AdapterRevision("a", "1"), AdapterRevision("a", "2"), AdapterRevision("b", "1")
    requests = [EngineRequest((1,) * 16, 1, adapter=adapter) for adapter in adapters]
    assert len({PromptDigest.of(request).hashes for request in requests}) == 4
    assert requests[0].cache_salt == ""  # The base's entries on disk keep their names.
