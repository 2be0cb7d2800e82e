"""A thinking budget at the head: alone, with a grammar, with draft tokens and after a replay."""

import asyncio
import json
from dataclasses import replace

import pytest

from inference.core.outputs import EngineOutput, FinishReason, ReasoningDelta, TextDelta
from inference.core.request import Chat, EngineRequest, Message, Request, ThinkingBudget
from inference.processing.input_processor import InputProcessor
from inference.processing.model_card import read_card
from inference.processing.output_processor import OutputProcessor
from inference.processing.thinking_budget import ReasoningLimiter
from inference.scheduler.scheduler import SchedulerConfig
from scripts.dev.local_ring import local_ring
from tests.support.scripted_models import (
    CHANNELS,
    CONFIG,
    HARMONY,
    TAGGED,
    TAGS,
    write_chat_tokenizer,
)

BUDGET = 6
OPENS = {"opens": True}
# Each model's template and markers, the template's arguments, and how the model begins its reply.
MODELS = {
    "opened by the prompt": (TAGGED, TAGS, OPENS, ""),
    "opened by the model": (TAGGED, TAGS, {"enable_thinking": True}, "<think>"),
    "spelled out": (TAGGED, [], OPENS, ""),
    "harmony": (HARMONY, CHANNELS, {}, "<|channel|>analysis<|message|>"),
}


@pytest.mark.parametrize(("template", "markers", "arguments", "start"), MODELS.values(), ids=MODELS)
def test_reasoning_is_closed_and_the_answer_follows(
    backend, make_model, tmp_path, template, markers, arguments, start
):
    folder = write_chat_tokenizer(make_model(tmp_path, CONFIG), template, markers)
    tokenizer = asyncio.run(backend.tokenizer(folder))
    processor = InputProcessor(read_card(folder), tokenizer)
    # Left alone, this model writes letters for ever, and would rather reason than answer.
    bias = dict.fromkeys(tokenizer.encode("abcdef"), 20.0)
    bias |= {tokenizer.added["<think>"]: 40.0} if start == "<think>" else {}
    begun = tokenizer.encode(start, add_special_tokens=False)
    plain = Request(
        None,
        (Chat((Message("user", "Hi"),)),),
        max_tokens=len(begun) + BUDGET + 30,
        sampling={"logit_bias": bias},
        template_arguments=arguments,
        thinking_budget=BUDGET,
    )

    async def reply(ring, request, so_far):
        (engine_request,) = processor.engine_requests(request, seed=1)
        return await ring.reply(replace(engine_request, reply=tuple(so_far)))

    async def run():
        requests = (plain, replace(plain, schema={"enum": ["yes"]}))
        async with local_ring(backend, folder, [0, 1, 2], SchedulerConfig()) as ring:
            replies = [await reply(ring, request, begun) for request in requests]
        # The model is its own draft, which knows of no budget and so proposes more reasoning.
        async with local_ring(backend, folder, [0, 2], SchedulerConfig(), draft=folder) as ring:
            for request, whole in zip(requests, replies, strict=True):
                ids = [token.id for token in whole]
                for cut in (0, BUDGET + 1):
                    rest = await reply(ring, request, [*begun, *ids[:cut]])
                    assert [token.id for token in rest] == ids[cut:]
        return zip(requests, replies, strict=True)

    for request, tokens in asyncio.run(run()):
        (engine_request,) = processor.engine_requests(request, seed=1)
        tokens = (*(replace(tokens[0], id=token) for token in begun), *tokens)
        output = OutputProcessor(0, engine_request, request, tokenizer)
        *events, finished = output.feed(EngineOutput(tokens=tokens, finish=FinishReason.STOP))
        reasoning, answer = (
            "".join(event.text for event in events if isinstance(event, kind))
            for kind in (ReasoningDelta, TextDelta)
        )
        assert len(reasoning) <= BUDGET < finished.reasoning_tokens
        assert json.loads(answer) == "yes" if request.schema else answer[0].isalpha()


def test_a_call_on_a_channel_is_not_reasoning(backend, make_model, tmp_path):
    folder = write_chat_tokenizer(make_model(tmp_path, CONFIG), HARMONY, CHANNELS)
    tokenizer = asyncio.run(backend.tokenizer(folder))
    budget = ThinkingBudget(BUDGET, may_call_tools=True)
    request = EngineRequest(tokenizer.encode("Hi"), max_tokens=99, thinking_budget=budget)
    limiter = ReasoningLimiter(request, tokenizer)
    call = '<|channel|>commentary to=functions.f<|message|>{"s": "more than the budget"}'
    for token in tokenizer.encode(call, add_special_tokens=False):
        assert limiter.forced is None
        limiter.consume(token)
