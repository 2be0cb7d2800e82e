"""A streamed reply goes on unchanged when nodes crash, freeze or leave."""

import signal
from itertools import islice

import pytest

from inference.backend.loader.shards import profile_model
from node.base.process import wait_for
from node.placement.policy.plans import stage_bytes
from scripts.dev.checkpoints import NEVER_END
from tests.support.nodes import chunks, cluster, endless, holders, send

SEEDED = {"model": "long", "prompt": "Once", "seed": 5, "frequency_penalty": 0.01, **NEVER_END}


def texts(response):
    for chunk in chunks(response):
        assert "error" not in chunk
        yield from (choice["text"] for choice in chunk["choices"])


def wait_until_moved(ingress, pipeline, tokens=20):
    """Wait until a pipeline other than `pipeline` has generated `tokens`, and return its id."""

    def moved():
        ready = [p for p in cluster(ingress)["placements"] if p["state"] == "ready"]
        return next(
            (p for p in ready if p["id"] != pipeline and p["activity"]["tokens"] > tokens), 0
        )

    return wait_for(moved, "the reply to go on")["id"]


def test_a_reply_survives_a_crash_a_freeze_and_ctrl_c(nodes, model_dir):
    options = ("--model-dir", model_dir, "--min-nodes", 3)
    ingress = nodes.start(*options, "--memory", "10kB")  # Too small to be a stage.
    alive = {node.name: node for node in (nodes.start(*options) for _ in range(4))}
    ingress.wait_for_members(5)
    faults = [(1, signal.SIGKILL), (0, signal.SIGSTOP), (0, signal.SIGINT)]
    with ingress.open("/v1/completions", SEEDED | {"max_tokens": 90_000, "stream": True}) as stream:
        pipeline = wait_until_moved(ingress, None)
        for position, fault in faults:
            victim = alive.pop(holders(ingress, "long")[position])
            victim.process.send_signal(fault)
            nodes.callback(victim.process.kill)
            pipeline = wait_until_moved(ingress, pipeline)
        assert victim.process.wait(30) == 0
        ingress.ask("/v1/cluster/unload", {"model": "long", "force": True})
        *parts, last = chunks(stream)
    assert last["error"]["code"] == "model_unloaded"
    text = "".join(choice["text"] for part in parts for choice in part["choices"])
    with ingress.open("/v1/completions", SEEDED | {"max_tokens": 90_000, "stream": True}) as stream:
        undisturbed = ""
        for piece in texts(stream):
            if len(undisturbed := undisturbed + piece) >= len(text):
                break
    assert len(text) > 80 and undisturbed.startswith(text)


@pytest.mark.slow
def test_a_reply_waits_for_a_node_that_it_cannot_do_without(nodes, model_dir, on_mlx):
    whole = stage_bytes(on_mlx(profile_model, model_dir / "long"), 0, 4)
    options = ("--model-dir", model_dir, "--memory", whole - 1000)
    first, second = nodes.cluster(2, *options)
    with endless(first) as stream:
        pipeline = cluster(first)["placements"][0]["id"]
        second.process.kill()
        wait_for(lambda: not cluster(first)["placements"], "the pipeline to end")
        status, answer = send(first, "/v1/cluster/load", {"model": "long"})
        assert status == 503 and repr(second.name) in answer["error"]["message"]
        third = nodes.start(*options)
        wait_until_moved(first, pipeline)
        assert sorted(holders(first, "long")) == [first.name, third.name]
        assert len(list(islice(texts(stream), 10))) == 10


def test_the_last_node_carries_on_alone(nodes, model_dir):
    first, second = nodes.cluster(2, "--model-dir", model_dir, "--min-nodes", 2)
    with endless(first):
        pipeline = cluster(first)["placements"][0]["id"]
        second.process.kill()
        wait_until_moved(first, pipeline)
