"""Diffusion language models on real nodes, as users meet them."""

import pytest

from node.base.process import wait_for
from scripts.dev.checkpoints import write_tokenizer, write_weights
from scripts.dev.diffusion_checkpoints import CONFIGS, mlx_vlm_reply
from tests.support.nodes import chunks, cluster, complete, holders, sdk, send

pytestmark = pytest.mark.slow

MESSAGES, RENDERED = [{"role": "user", "content": "Hi"}], "user: Hi\nassistant:"


def placement(node, model):
    return next(each for each in cluster(node)["placements"] if each["model"] == model)


def test_diffusion_models_answer_chats(nodes, on_mlx, make_model, tmp_path):
    root = make_model(tmp_path / "models" / "tiny").parent
    for name, config in CONFIGS.items():
        write_tokenizer(on_mlx(write_weights, root / name, config), 320)
    started = nodes.cluster(2, "--model-dir", root, "--min-nodes", 2)
    node, beside = started[0], complete(started[0])
    listed = {entry["id"]: entry for entry in node.ask("/v1/models")["data"]}
    for model in CONFIGS:
        assert (listed[model]["kind"], listed[model]["chat"]) == ("diffusion", True)
        options = {"max_tokens": 40, "temperature": 0.8, "seed": 7}
        body = {"model": model, "messages": MESSAGES, **options}
        create = sdk(node).chat.completions.create
        text = create(**body).choices[0].message.content
        expected = on_mlx(mlx_vlm_reply, root / model, RENDERED, **options)
        assert text.strip("\ufffd \n") == expected.strip("\ufffd \n")
        parts = [chunk.choices[0].delta.content for chunk in create(**body, stream=True)]
        assert "".join(filter(None, parts)) == text
        stopped = create(**body, stop=[stop := text[20:23]]).choices[0]
        assert (stopped.message.content, stopped.finish_reason) == (text.split(stop)[0], "stop")
        assert len(holders(node, model)) == 1 and placement(node, model)["why_whole"]

        short = {"model": model, "messages": MESSAGES}
        assert node.ask("/v1/messages", short | {"max_tokens": 5})["usage"]["output_tokens"] == 5
        ollama = short | {"stream": False, "options": {"num_predict": 5}}
        assert node.ask("/api/chat", ollama)["eval_count"] == 5
        responses = {"model": model, "input": "Hi", "max_output_tokens": 16}
        assert node.ask("/v1/responses", responses)["usage"]["output_tokens"] == 16
        status, answer = send(node, "/v1/chat/completions", body | {"logprobs": True})
        assert (status, answer["error"]["param"]) == (400, "logprobs")

        long = body | {"max_tokens": 20_000, "temperature": 0, "stream": True}
        with node.open("/v1/chat/completions", long) as stream:
            next(c for c in chunks(stream) if c["choices"][0]["delta"].get("content"))
            assert complete(node) == beside
        wait_for(
            lambda m=model: not placement(node, m)["activity"]["running"], "it to be cancelled"
        )

    body = {"model": "llada", "prompt": "Once", "max_tokens": 600, "temperature": 0}
    undisturbed = node.ask("/v1/completions", body)["choices"][0]["text"]
    victim, ingress = sorted(started, key=lambda each: each.name not in holders(node, "llada"))
    with ingress.open("/v1/completions", body | {"stream": True}) as stream:
        parts = chunks(stream)
        text = next(parts)["choices"][0]["text"]
        victim.process.kill()
        text += "".join(choice["text"] for part in parts for choice in part["choices"])
    assert text == undisturbed and holders(ingress, "llada") == [ingress.name]
