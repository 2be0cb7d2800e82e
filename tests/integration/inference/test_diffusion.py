"""Diffusion language models, in one process."""

import asyncio
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace

import pytest

from inference.backend.checkpoint.tokenizers import load_tokenizer
from inference.core.concurrency import together
from inference.core.failures import Failure
from inference.core.outputs import FinishReason
from inference.core.request import Chat, EngineRequest, Request, SamplingParams, Tool, ToolChoice
from inference.engine.diffusion import DiffusionEngine, next_output
from inference.processing.diffusion import for_diffusion
from inference.processing.model_card import card_from_configs
from inference.scheduler.memory import Shortage
from scripts.dev.checkpoints import END_TOKEN, write_tokenizer, write_weights
from scripts.dev.diffusion_checkpoints import CONFIGS, mlx_vlm_reply

CARD = card_from_configs({}, {})
WITH_TOOL = (Chat((), (Tool("f", "", {}),)),)


class Allocator:
    """Grants leases for up to `limit` tokens."""

    def __init__(self, limit):
        self.limit, self.tokens = limit, 0

    async def try_grow(self, demand):
        self.tokens = demand.tokens if demand.tokens <= self.limit else self.tokens
        return demand.tokens <= self.limit

    async def grow_evicting(self, demand):
        return Shortage(self.limit, is_temporary=False)

    async def shrink(self, demand):
        self.tokens = demand.tokens


@asynccontextmanager
async def engine_of(backend, folder, allocator):
    model = await backend.load_diffusion_model(folder, None)
    engine = DiffusionEngine(model, backend.executor, allocator)
    running = asyncio.create_task(engine.run())
    yield engine
    running.cancel()
    await backend.unload(model)


@pytest.mark.slow
@pytest.mark.parametrize("bits", [None, 4])
@pytest.mark.parametrize("name", CONFIGS)
def test_replies_that_take_turns_equal_mlx_vlm(backend, on_mlx, tmp_path, name, bits):
    write_tokenizer(on_mlx(write_weights, tmp_path, CONFIGS[name], bits=bits), 320)
    tokenizer, prompt = load_tokenizer(tmp_path, trust_remote_code=False), "Once upon a time " * 20
    sampled = SamplingParams(temperature=0.8, top_p=0.9)
    first = EngineRequest(tokenizer.encode(prompt), 40, sampled, seed=7, end_tokens=(END_TOKEN,))
    greedy = replace(first, sampling=SamplingParams(temperature=0))
    requests, allocator = [first, replace(first, choice=1), greedy], Allocator(1500)

    async def run():
        async def reply(request):
            return [token.id async for out in engine.generate(request) for token in out.tokens]

        async with engine_of(backend, tmp_path, allocator) as engine:
            replies = await together(*map(reply, requests))
            assert await reply(replace(first, reply=tuple(replies[0][:3]))) == replies[0][3:]
            async with aclosing(engine.generate(replace(first, max_tokens=800))) as cancelled:
                await anext(cancelled)
                with pytest.raises(Failure, match="must fit together"):
                    await reply(replace(first, max_tokens=2000))
                assert engine.stats().running == 1, "The refusal waited for the running reply."
            with pytest.raises(Failure, match="must fit together"):
                await reply(replace(first, max_tokens=2000))
            assert (engine.stats().running, allocator.tokens) == (0, 0)
            return replies

    replies = asyncio.run(run())
    assert replies[0] != replies[1]
    for request, reply in zip(requests, replies, strict=True):
        options = {"temperature": request.sampling.temperature, "top_p": request.sampling.top_p}
        expected = on_mlx(
            mlx_vlm_reply, tmp_path, prompt, max_tokens=40, seed=7 + request.choice, **options
        )
        text = tokenizer.decode([token for token in reply if token != END_TOKEN])
        assert text.rstrip("\ufffd") == expected.rstrip("\ufffd")


@pytest.mark.parametrize(
    ("sent", "reply", "before", "tokens", "finish"),
    [
        pytest.param((), (1, 2), 0, [1, 2], None, id="a block"),
        pytest.param((), (1, 2, 9, 3), 2, [9], FinishReason.STOP, id="an end token within it"),
        pytest.param((), (1, 2, 3, 4), 2, [3, 4], FinishReason.LENGTH, id="the last"),
        pytest.param((), (1, 2), 2, [], FinishReason.STOP, id="the model has no more"),
        pytest.param((1, 2, 3), (1, 2), 0, [], None, id="a replay behind the client"),
        pytest.param((1,), (1, 2), 0, [2], None, id="a replay that passes the client"),
    ],
)
def test_next_output(sent, reply, before, tokens, finish):
    output = next_output(EngineRequest((0,), 4, end_tokens=(9,), reply=sent), reply, before)
    assert ([token.id for token in output.tokens], output.finish) == (tokens, finish)


def test_a_replay_that_comes_out_otherwise_fails():
    with pytest.raises(Failure, match="cannot go on"):
        next_output(EngineRequest((0,), 4, reply=(1, 3)), (1, 2), 0)


@pytest.mark.parametrize(
    ("model", "fields", "param"),
    [
        ("llada", {"sampling": {"frequency_penalty": 0.5}}, "frequency_penalty"),
        ("llada", {"sampling": {"logit_bias": {1: 2.0}}}, "logit_bias"),
        ("gemma", {"sampling": {"top_k": 5}}, "top_k"),
        ("llada", {"logprobs": 0}, "logprobs"),
        ("llada", {"schema": {}}, "response_format"),
        ("llada", {"prompts": WITH_TOOL, "tool_choice": ToolChoice("required")}, "tool_choice"),
    ],
)
def test_options_that_cannot_apply_are_refused(model, fields, param):
    with pytest.raises(Failure) as refused:
        for_diffusion(replace(Request("m", ("Hi",)), **fields), CARD, CONFIGS[model])
    assert (refused.value.kind.status, refused.value.param) == (400, param)


def test_neutral_options_pass_and_defaults_are_mlx_vlms():
    sampling = {"top_k": 5, "frequency_penalty": 0.0, "repetition_penalty": 1.0}
    request = for_diffusion(Request("m", WITH_TOOL, sampling=sampling), CARD, CONFIGS["llada"])
    assert (request.max_tokens, request.sampling) == (2048, sampling | {"temperature": 0})
