"""Finding a model's draft head from names and configs."""

import pytest

from inference.backend.compat.drafters import bundled_head_tensors
from inference.core.weight_files import head_weights
from node.models.draft_heads import (
    BundledHead,
    declares_head,
    may_have_assistant,
    may_hold_head,
    sibling_heads,
)

IDS = [
    "org/Qwen-9B-4bit",
    "org/Qwen-9B-MTP-bf16",
    "org/Qwen-9B-MTP-4bit",
    "org/Qwen-27B-MTP-4bit",
    "other/Qwen-9B-MTP-4bit",
    "org/gemma-4-31B-it-assistant-bf16",
]


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("org/Qwen-9B-4bit", ["org/Qwen-9B-MTP-4bit", "org/Qwen-9B-MTP-bf16"]),
        ("org/Qwen-9B-MLX-8bit", ["org/Qwen-9B-MTP-4bit", "org/Qwen-9B-MTP-bf16"]),
        ("org/gemma-4-31b-it-4bit", ["org/gemma-4-31B-it-assistant-bf16"]),
        ("org/Qwen-9B-Base-4bit", []),
        ("org/Qwen-9B-MTP-4bit", []),
    ],
)
def test_sibling_heads(model, expected):
    assert sibling_heads(model, IDS) == expected


def test_a_head_may_be_declared_or_only_shipped():
    assert declares_head({"text_config": {"mtp_num_hidden_layers": 1}})
    assert not declares_head({"num_nextn_predict_layers": 0, "mtp_num_hidden_layers": "1"})
    assert may_hold_head({}, ["mtp.fc.weight"]) and not may_hold_head({}, ["model.norm.weight"])


def test_a_head_may_have_files_of_its_own():
    heads = ["model-mtp.safetensors", "mtp/weights.safetensors", "optiq/mtp.safetensors"]
    others = ["model.safetensors", "optiq/optiq_vision.safetensors", "smtp.safetensors", "mtp.json"]
    assert head_weights([*others, *heads], ["model.safetensors"]) == heads
    assert head_weights(heads, heads) == []


def test_a_sibling_is_expected_only_where_a_head_is_missing():
    assert BundledHead(is_declared=True).sibling_mark == "MTP"
    assert BundledHead(may_have_assistant=True).sibling_mark == "assistant"
    for head in BundledHead(), BundledHead(True, False), BundledHead(True, True, frozenset("w")):
        assert head.sibling_mark is None
    types = "gemma4", "gemma4_assistant", "gemma3"
    assert [may_have_assistant({"model_type": each}) for each in types] == [True, False, False]


@pytest.mark.slow
def test_a_head_that_mlx_vlm_cannot_tell_by_name_is_unsupported():
    config = {"model_type": "inkling2", "mtp_config": {"block_size": 8}}
    assert bundled_head_tensors(config, ["model.norm.weight"]) is None
