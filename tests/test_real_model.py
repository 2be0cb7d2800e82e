"""With the one real model, which is downloaded on first use."""

from tests.models import REAL_MODEL
from tests.nodes import holders, sdk


def test_a_split_model_answers_from_either_port(nodes):
    pair = nodes.cluster(2, "--memory", "400MB", hub=True)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    options = {"model": REAL_MODEL, "messages": question, "temperature": 0, "max_tokens": 20}
    (choice,) = sdk(pair[0]).chat.completions.create(**options).choices
    assert choice.message.content.startswith("The capital of France is Paris.")
    assert sorted(holders(pair[0], REAL_MODEL)) == ["n1", "n2"]
    stream = sdk(pair[1]).chat.completions.create(**options, stream=True)
    assert "".join(part.choices[0].delta.content or "" for part in stream) == choice.message.content
