"""Nothing in a request is silently ignored: each field is used, refused or known to be harmless."""

import asyncio
from fnmatch import fnmatchcase
from functools import cache

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from anthropic.types import beta, message_create_params
from ollama import _types as ollama
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_params
from openai.types.responses import response_create_params

from inference.core.failures import Failure
from inference.core.outputs import (
    ArgumentsDelta,
    ChoiceFinished,
    FinishReason,
    ToolCallStarted,
    Usage,
)
from inference.core.request import ToolChoice
from node.api.anthropic.messages import Messages
from node.api.common.image_urls import inline_images
from node.api.ollama.generation import OllamaChat, OllamaGenerate
from node.api.openai.chat import ChatCompletion
from node.api.openai.completions import TextCompletion
from node.api.openai.response_store import ResponseStore
from node.api.openai.responses import Responses
from tests.support.sdk_fields import FieldSurvey

HI = [{"role": "user", "content": "Hi"}]
TOOLS = [{"name": name, "function": {"name": name}} for name in "ab"]
CHAT = {"messages": HI, "tools": TOOLS}


def responses(body):
    return Responses(
        body,
        ResponseStore(),
        referenced={name: f'{{"content": "item {name}"}}' for name in ("", "a", "b")},
    )


DIALECTS = {
    "chat": (chat_params.CompletionCreateParamsStreaming, CHAT, ChatCompletion),
    "completions": (
        completion_create_params.CompletionCreateParamsStreaming,
        {"prompt": "Hi"},
        TextCompletion,
    ),
    "responses": (
        response_create_params.ResponseCreateParamsStreaming,
        {"input": HI, "tools": TOOLS, "instructions": "S"},
        responses,
    ),
    "messages": (message_create_params.MessageCreateParamsStreaming, CHAT, Messages),
    "beta messages": (beta.message_create_params.MessageCreateParamsStreaming, CHAT, Messages),
    "ollama chat": (ollama.ChatRequest, CHAT, OllamaChat),
    "ollama generate": (ollama.GenerateRequest, {"prompt": "Hi"}, OllamaGenerate),
}

# Fields that are accepted and change nothing, by the reason why that is right.
HARMLESS = {
    "They are about billing, routing or records.": """
        request.user request.metadata request.safety_identifier request.service_tier request.speed
        request.store request.access_programs request.storage_routing request.diagnostics
        request.inference_geo request.user_profile_id request.workspace_id request.betas
        request.billing_policy request.fallbacks request.fallback_credit_token
        request.server_timeout_minutes stream_options.include_obfuscation
    """,
    "They tune a cache or a speed-up, and ringlet's need no hints.": """
        *.cache_control *.prompt_cache_breakpoint request.prompt_cache_key request.prediction
        request.prompt_cache_retention prompt_cache_options.mode prompt_cache_options.ttl
        prompt_cache_options.comparison_response_id tools:custom.eager_input_streaming
    """,
    "They save tokens, and the model is shown everything instead.": """
        *.defer_loading edits:clear_* request.image *.detail content:image.transformations
    """,
    "They are hints that only the vendor's models were trained on.": """
        *.verbosity reasoning.context reasoning.mode reasoning.experimental
        output_config.task_budget *.phase *json_schema.name *json_schema.description
        *grammar.syntax tools:function.output_schema
    """,
    "They say how reasoning is returned, and it is always returned as it is.": """
        reasoning.summary reasoning.generate_summary thinking:*.display thinking:*.block_binding
        input:reasoning.encrypted_content content:redacted_thinking content:thinking.signature
    """,
    "They label what an earlier reply held, and are not part of its text.": """
        input:*.id input:*.status content:tool_result.status *.toolset_name *:text.citations
        content:output_text.annotations content:output_text.logprobs input:additional_tools.role
        input:function_call_output.name input:function_call_output.namespace
        input:tool_search_output.call_id input:tool_search_output.execution
    """,
    "They only matter beside something that is refused or left out.": """
        *.caller *.allowed_callers *.async request.max_tool_calls request.background_options
        options.mirostat_eta options.mirostat_tau thread:create resumption:* *.file_id *.file_url
        source:*.media_type
    """,
    "They are the default, or follow from another field.": """
        *format:text tool_choice:auto tool_choice:tool.disable_parallel_tool_use tools.type
        input_audio.format format:audio/wav
    """,
    "They tune llama.cpp's runner.": """
        options.numa options.num_batch options.num_gpu options.main_gpu options.low_vram
        options.f16_kv options.logits_all options.vocab_only options.use_mmap options.use_mlock
        options.embedding_only options.num_thread options.num_keep options.penalize_newline
    """,
    "Agents offer these hosted tools unasked. They are left out, as docs/api.md says.": """
        tools:web_search* tools:web_fetch_* tools:code_execution_* tools:tool_search*
        tools:image_generation tools:local_shell tools:clock tools:wait_* tools:advisor_*
        tools:mcp_toolset
    """,
}
# These are used, but the survey's bodies are too small to show it. Other tests do.
USED = """
    request.previous_response_id messages:system.clear_at *allowed_tools.tools
    tool_choice:allowed_tools content:reasoning_text
"""
# Each kind of block or tool is spelled out, so that one that an SDK adds has to be classed.
REFUSED = """
    request.audio request.modalities request.moderation request.web_search_options request.best_of
    request.background request.context_management request.conversation request.prompt
    request.compaction request.container request.mcp_servers request.template request.context
    request.width request.height request.steps options.mirostat options.tfs_z options.typical_p
    messages:assistant.audio prompt_cache_options.prewarm citations.enabled edits:compact_*
    compaction:* mcp_servers:* thread:continue resumption:enabled.token source:file source:url
    input:configuration_update.tools content:advisor_tool_result
    content:bash_code_execution_tool_result content:browser_state content:code_execution_tool_result
    content:compaction content:container_upload content:fallback content:file
    content:input_video_reference content:mcp_tool_listing content:mcp_tool_result
    content:mcp_tool_use content:server_tool_use content:text_editor_code_execution_tool_result
    content:tool_addition content:tool_reference content:tool_removal
    content:tool_search_tool_result content:web_fetch_tool_result content:web_search_tool_result
    input:apply_patch_call input:apply_patch_call_output input:clock_call input:clock_call_output
    input:code_interpreter_call input:compaction input:compaction_trigger input:computer_call
    input:computer_call_output input:file_search_call input:image_generation_call
    input:local_shell_call input:local_shell_call_output input:mcp_approval_request
    input:mcp_approval_response input:mcp_call input:mcp_list_tools input:program
    input:program_output input:reasoning_deadline input:shell_call input:shell_call_output
    input:tool_search_call input:video_metadata_call input:video_metadata_call_output
    input:video_read_call input:video_read_call_output input:web_search_call
    tool_choice:apply_patch tool_choice:file_search tool_choice:mcp
    tool_choice:programmatic_tool_calling tool_choice:shell tools:apply_patch tools:bash_20241022
    tools:bash_20250124 tools:browser_toolset_20260801 tools:code_interpreter tools:computer
    tools:computer_20241022 tools:computer_20250124 tools:computer_20251124
    tools:computer_toolset_20260801 tools:computer_use_preview tools:file_search tools:mcp
    tools:memory_20250818 tools:programmatic_tool_calling tools:shell tools:text_editor_20241022
    tools:text_editor_20250124 tools:text_editor_20250429 tools:text_editor_20250728
    tools:video_read
"""


def matches(name, patterns):
    """Whether `name` is listed. A pattern for a kind of object does not cover its fields."""
    return any(fnmatchcase(name, p) and ("." in name) == ("." in p) for p in patterns.split())


@cache
def is_harmless(name):
    return matches(name, " ".join(HARMLESS.values()))


@pytest.mark.parametrize(("kind", "base", "parse"), DIALECTS.values(), ids=DIALECTS)
def test_every_field_of_the_sdks_is_used_refused_or_harmless(kind, base, parse):
    def observe(body):
        exchange = parse(body)
        reports_usage = "total_tokens" in exchange.frames(Usage(1, 1, 0, 0, 0))
        return exchange.request, exchange.is_streamed, exchange.keep_seconds, reports_usage

    verdicts = FieldSurvey(kind, base, observe, is_harmless).verdicts
    assert verdicts["request.model"] == "used"
    unclassed = {
        name: verdict
        for name, verdict in verdicts.items()
        if (verdict == "ignored" and not (is_harmless(name) or matches(name, USED)))
        or (verdict == "refused" and not matches(name, REFUSED))
    }
    assert not unclassed, "Support each of these, or list it in HARMLESS or REFUSED."


PDF = {"type": "document", "source": {"type": "base64", "data": "JVBERi0="}}
LINK = {"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}


@pytest.mark.parametrize(
    ("parse", "field", "part"),
    [
        (ChatCompletion, "messages", LINK),
        (ChatCompletion, "messages", {"type": "input_audio", "input_audio": {}}),
        (responses, "input", {"type": "input_image", "image_url": "https://example.com/a.png"}),
        (Messages, "messages", PDF),
    ],
)
def test_an_unreadable_part_is_refused_only_while_it_is_new(parse, field, part):
    sent = [*HI, {"role": "user", "content": [part]}]
    with pytest.raises(Failure, match=f"{field}.1.content: "):
        parse({field: sent})
    (chat,) = parse({field: [*sent, {"role": "assistant", "content": "?"}, *HI]}).request.prompts
    assert chat.messages[1].content.startswith("[A")


def test_only_a_new_image_that_cannot_be_fetched_fails_the_request():
    async def run():
        async with TestServer(web.Application()) as empty:
            link = {"type": "image_url", "image_url": {"url": str(empty.make_url("/gone.png"))}}
            sent = [{"role": "user", "content": [link]}]
            later = [*sent, {"role": "assistant", "content": "?"}, *HI]
            await inline_images({"messages": later}, None)
            with pytest.raises(Failure, match="cannot be fetched"):
                await inline_images({"messages": sent}, None)

    asyncio.run(run())


def test_ollama_keeps_the_history_if_asked():
    assert OllamaChat(CHAT).request.drops_history
    assert not OllamaChat(CHAT | {"truncate": False}).request.drops_history


def test_a_chat_whose_custom_call_broke_off_ends_as_if_cut():
    chat = ChatCompletion({"messages": HI, "tools": [{"custom": {"name": "patch"}}]})
    chat.frames(ToolCallStarted(0, "1", "patch"))
    chat.frames(ArgumentsDelta(0, '{"input": "half'))
    assert '"finish_reason": "length"' in chat.frames(ChoiceFinished(0, FinishReason.CALLS))


def test_what_agents_always_send_is_accepted():
    result = {"type": "tool_result", "tool_use_id": "1", "content": "Read."}
    reminder = {"role": "system", "content": "Once.", "clear_at": "next_user_message"}
    claude_code = {
        "messages": [*HI, reminder, {"role": "user", "content": [result, PDF]}],
        "thinking": {"type": "enabled", "budget_tokens": 31999},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "mcp_servers": [],
    }
    request = Messages(claude_code).request
    assert request.thinking_budget == 31999 and "Once." not in repr(request)
    codex = {
        "input": [*HI, {"type": "web_search_call", "status": "completed"}, *HI],
        "tools": [{"type": kind} for kind in ("web_search", "tool_search", "image_generation")],
        "include": ["reasoning.encrypted_content"],
        "text": {"verbosity": "low"},
        "reasoning": {"effort": "high", "summary": "auto"},
        "background": False,
    }
    assert responses(codex).request.template_arguments["reasoning_effort"] == "high"


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"max_tokens": -1, "thinking_budget": -1}, {"max_tokens": None, "thinking_budget": None}),
        ({"thinking_token_budget": 5}, {"thinking_budget": 5}),
        ({"guided_json": '{"type": "array"}'}, {"schema": {"type": "array"}, "is_strict": True}),
        ({"structured_outputs": {"choice": ["a.", "b"]}}, {"pattern": r"a\.|b"}),
        ({"n": 2, "best_of": 2, "stop_token_ids": [7]}, {"n": 2, "stop_tokens": (7,)}),
        (
            {"tool_choice": {"type": "allowed_tools", "allowed_tools": {"tools": TOOLS[:1]}}},
            {"tool_choice": ToolChoice("required", ("a",))},
        ),
    ],
)
def test_other_servers_fields(fields, expected):
    assert vars(ChatCompletion(CHAT | fields).request).items() >= expected.items()
