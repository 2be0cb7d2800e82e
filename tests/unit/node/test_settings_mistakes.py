"""What is made of a line of settings.toml that is not as the docs show it."""

import pytest

from node.settings import document
from node.settings.schema import ModelSettings, validate

KEY = "0a1b2c3d" * 6


def refusal(line):
    with pytest.raises(document.InvalidFile) as caught:
        document.read(f"[models.a]\n{line}\n")
    return str(caught.value)


@pytest.mark.parametrize(
    ("line", "secret"),
    [
        ('api_key = "s3cret"', "s3cret"),
        ("api_key = \u201cs3cret\u201d", "s3cret"),
        ("HF_TOKEN=s3cret", "s3cret"),
        ("password: s3cret", "s3cret"),
        (f"hf_{KEY[:34]}", KEY[:34]),
        (f'cluster = "{KEY}"', KEY),
    ],
)
def test_a_key_is_not_quoted(line, secret):
    message = refusal(line)
    assert secret not in message and "<hidden>" in message and "(at line 2)" in message


def test_a_count_of_tokens_is_no_key():
    assert refusal("max_token = 500").endswith("The line reads: max_token = 500")
    assert refusal("max_tokens = 32k").endswith("The line reads: max_tokens = 32k")


@pytest.mark.parametrize(
    "name",
    sorted(
        ModelSettings.model_fields.keys()
        - {"pin", "offload", "draft", "profiles", "adapter", "template_arguments"}
    ),
)
def test_every_number_may_be_quoted(name):
    number = {"kv_bits": 8, "sparse_prefill": 0.5}.get(name, 1)
    plain, quoted = (validate({"models": {"a": {name: each}}}) for each in (number, str(number)))
    assert plain == quoted
