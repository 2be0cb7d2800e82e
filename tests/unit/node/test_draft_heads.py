"""Finding a model's draft head from names and configs."""

import pytest

from node.models.draft_heads import declares_head, may_hold_head, sibling_heads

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
