"""Builds the grammar for structured output and forced tool calls, in llguidance's Lark syntax."""

import json
import re
from collections.abc import Sequence
from typing import Any

from llguidance import LLMatcher, regex_to_lark

from inference.core.failures import Failure, FailureKind
from inference.core.request import Request, Schema, Tool
from inference.processing.reply_format import BARE_CALL, ReplyFormat
from inference.processing.schemas import json_rule, relaxed, rule_error
from inference.processing.tokenizer import Tokenizer

MAX_SCHEMA_LENGTH = 2**20  # Characters of JSON.

_ANY_TEXT = "/(?s:.*)/"


def needs_grammar(request: Request, tools: Sequence[Tool]) -> bool:
    """Whether the reply is constrained: by its format, or by a required, named or strict tool."""
    choice = request.tool_choice
    constrains_calls = choice.mode == "required" or any(
        tool.strict or choice.names for tool in tools
    )
    return constrains_calls or request.is_structured


class GrammarBuilder:
    """Builds one grammar, which covers a whole reply: reasoning, then an answer or tool calls.

    The private methods return Lark expressions, and collect the rules that these refer to.
    """

    def __init__(self, tokenizer: Tokenizer, reply_format: ReplyFormat, ll_tokenizer: Any) -> None:
        """`ll_tokenizer` is the result of `tokenizer.llguidance_tokenizer`."""
        self._tokenizer, self._reply_format, self._ll_tokenizer = (
            tokenizer,
            reply_format,
            ll_tokenizer,
        )
        self._rules = ["SPACE: /[ \\n]{1,4}/"]

    def build(
        self, request: Request, tools: Sequence[Tool], *, in_reasoning: bool, may_reason: bool
    ) -> str:
        """The grammar's text. Raises a Failure for a schema that llguidance cannot enforce.

        `in_reasoning` says that the prompt has already opened the reasoning, and `may_reason` that
        the model may open it.
        """
        reply_format, answers = self._reply_format, []
        forced = request.tool_choice.mode == "required"
        opening = self._literal(reply_format.answer_start)
        if request.schema is not None and not forced:
            answer = self._json(request.schema, "response_format", strict=request.is_strict)
            answers.append(f"{opening} {answer}")
        elif request.pattern is not None and not forced:
            answers.append(f"{opening} {self._regex(request.pattern)}")
        elif not forced:
            answers.append(f"{opening} {self._text_without(reply_format.call_start)}")
        if tools:
            names = request.tool_choice.names
            allowed = [tool for tool in tools if not names or tool.name in names]
            calls = self._calls(allowed, request.tool_choice.parallel)
            after_text = not forced and not request.is_structured and not reply_format.harmony
            start = self._text_through if after_text else self._literal
            answers.append(f"{start(reply_format.call_start)} {calls}")
        reasoning = ""
        if in_reasoning:
            reasoning = f"{self._text_through(reply_format.think_end)} SPACE?"
        elif may_reason:
            opened = self._literal(reply_format.think_start)
            reasoning = f"({opened} {self._text_through(reply_format.think_end)} SPACE?)?"
        grammar = "\n".join([f"start: {reasoning} ({' | '.join(answers)})", *self._rules])
        matcher = LLMatcher(self._ll_tokenizer, grammar, log_level=0)
        matcher.compute_bitmask()
        if matcher.is_error():
            raise _unsupported("tools" if tools else "response_format", matcher.get_error())
        return grammar

    def _calls(self, tools: Sequence[Tool], parallel: bool) -> str:
        """One or more calls of `tools`, from just after the first call's start marker."""
        reply_format, options = self._reply_format, []
        for tool in tools:
            before, after = map(self._literal, reply_format.around_arguments(tool.name))
            options.append(f"{before} {self._arguments(tool)} {after}")
        call = self._add_rule(" | ".join(options))
        if not parallel or reply_format.harmony or reply_format.call_start == BARE_CALL:
            return call
        return f"{call} (SPACE? {self._literal(reply_format.call_start)} {call})*"

    def _arguments(self, tool: Tool) -> str:
        schema = tool.parameters | {"type": "object"}
        if schema.keys().isdisjoint(("anyOf", "oneOf", "allOf", "$ref")):
            schema = {"additionalProperties": False} | schema
        if not tool.strict and len(json.dumps(schema)) > MAX_SCHEMA_LENGTH:
            schema = {"type": "object"}
        return self._json(schema, "tools", strict=tool.strict)

    def _json(self, schema: Schema, param: str, *, strict: bool) -> str:
        """JSON that fits `schema`: all of it if `strict`. An error names the field `param`."""
        if len(json.dumps(schema)) > MAX_SCHEMA_LENGTH:
            raise _unsupported(param, f"it is longer than {MAX_SCHEMA_LENGTH} characters")
        if not strict:
            return self._add_rule(json_rule(relaxed(schema), lenient=True))
        if error := rule_error(rule := json_rule(schema, lenient=False)):
            raise _unsupported(param, error)
        return self._add_rule(rule)

    def _regex(self, pattern: str) -> str:
        if error := rule_error(rule := f"/{regex_to_lark(pattern, '')}/"):
            raise _unsupported("structured_outputs", error)
        return self._add_rule(rule)

    def _text_through(self, marker: str) -> str:
        """Any text, up to and including `marker`."""
        first, *others = self._split(marker)
        if isinstance(first, int):
            return f"{self._text_without(marker)} {self._literal(marker)}"
        lazy = self._add_rule(f"{_ANY_TEXT} {_symbol(first)}", options="[lazy]")
        return " ".join([lazy, *map(_symbol, others)])

    def _text_without(self, marker: str) -> str:
        """Any text that does not contain `marker`, even written in ordinary tokens."""
        escaped = re.sub(r"[\\/.+*?()|\[\]{}^$]", r"\\\g<0>", marker)
        return self._add_rule(f"{_ANY_TEXT} & ~/(?s:.*){escaped}(?s:.*)/", name="TEXT")

    def _literal(self, text: str) -> str:
        return " ".join(map(_symbol, self._split(text)))

    def _split(self, text: str) -> list[str | int]:
        """`text` as strings and special token ids, less end tokens: one follows every grammar."""
        parts: list[str | int] = []
        for part in self._tokenizer.split_at_added(text):
            token = self._tokenizer.added.get(part)
            if token is None or not self._ll_tokenizer.is_special_token(token):
                parts.append(part)
            elif token not in self._ll_tokenizer.eos_tokens:
                parts.append(token)
        return parts

    def _add_rule(self, body: str, *, name: str = "rule", options: str = "") -> str:
        """Adds a rule, and returns its unique name. Lark reads an upper-case name as a terminal."""
        name = f"{name}_{len(self._rules)}"
        self._rules.append(f"{name}{options}: {body}")
        return name


def _symbol(part: str | int) -> str:
    return f"<[{part}]>" if isinstance(part, int) else json.dumps(part, ensure_ascii=False)


def _unsupported(param: str, error: str) -> Failure:
    reason = re.sub(r"^at \d+\(\d+\): ", "", error.strip().splitlines()[0])[:300]
    message = f"{param}: this schema cannot be enforced: {reason}."
    return Failure(FailureKind.UNSUPPORTED_SCHEMA, message, param)
