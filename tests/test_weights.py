import json

from node.weights import files

REPO = [
    *("config.json", "tokenizer.json", "chat_template.jinja", "README.md", "modeling.py"),
    *("pytorch_model.bin", "consolidated.safetensors", "onnx/config.json", "model.safetensors"),
    *("model-00001-of-00001.safetensors", "original/model.safetensors", "vocab.py"),
]


def test_downloads_take_no_code_and_one_set_of_weights(tmp_path):
    assert files.small_files(REPO) == ["chat_template.jinja", "config.json", "tokenizer.json"]
    listed = {"a": "model-00001-of-00001.safetensors", "b": "../model.safetensors"}
    (tmp_path / files.INDEX).write_text(json.dumps({"weight_map": listed}))
    assert files.weight_files(tmp_path, REPO) == ["model-00001-of-00001.safetensors"]
