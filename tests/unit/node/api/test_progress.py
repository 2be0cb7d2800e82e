"""A prompt's progress in a stream, as the official SDKs read it."""

import anthropic
import httpx2
import openai
import pytest

from inference.core.outputs import ChoiceFinished, FinishReason, TextDelta, Usage
from node.api.anthropic.messages import Messages
from node.api.common.progress import progress_comment
from node.api.openai.chat import ChatCompletion
from node.cluster.requests import PromptProgress, RequestState, RequestStatus

ASKED = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 5}
PROGRESS = PromptProgress(total=900, cached=100, processed=500, seconds=2, seconds_left=3)
READING = RequestStatus("id", "m", "client", 0, RequestState.READING, progress=PROGRESS)


def streamed(exchange):
    """A stream with one keep-alive while the prompt is read, and then the reply "Yes"."""
    exchange.status = lambda: READING
    waiting = exchange.opening() + progress_comment(exchange) + exchange.keep_alive()
    events = TextDelta(0, "Yes"), ChoiceFinished(0, FinishReason.STOP), Usage(900, 1, 1, 1, 1)
    return waiting + "".join(map(exchange.frames, events))


def client_reading(sdk, text):
    headers = {"Content-Type": "text/event-stream"}
    transport = httpx2.MockTransport(lambda _: httpx2.Response(200, text=text, headers=headers))
    return sdk(api_key="none", http_client=httpx2.Client(transport=transport))


@pytest.mark.parametrize("is_asked", [False, True])
def test_openai_gets_a_comment_unless_it_asks_for_chunks(is_asked):
    text = streamed(ChatCompletion(ASKED | {"stream": True, "return_progress": is_asked}))
    chunks = list(client_reading(openai.OpenAI, text).chat.completions.create(**ASKED, stream=True))
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "Yes"
    reported = [c.prompt_progress for c in chunks if "prompt_progress" in c.model_extra]
    expected = {"total": 900, "cache": 100, "processed": 500, "time_ms": 2000, "seconds_left": 3}
    assert reported == [expected] * is_asked
    assert (": prompt_progress {" in text) != is_asked


def test_anthropic_skips_the_comment():
    text = streamed(Messages(ASKED | {"stream": True}))
    assert "\n\n: prompt_progress {" in text
    with client_reading(anthropic.Anthropic, text).messages.stream(**ASKED) as stream:
        assert stream.get_final_text() == "Yes"
