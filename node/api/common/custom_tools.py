"""OpenAI's custom tools, which take free text. The model sees each as a function of one string."""

import json
import re

from inference.core.request import Tool, ToolCall
from node.api.common.body import Json

_PARAMETERS = {"properties": {"input": {"type": "string"}}, "required": ["input"]}
_OPENING = '{"input": "'
_STRING_BODY = re.compile(r'(?:[^"\\]+|\\.)*+')


def custom_tool(name: str, description: str, input_format: Json) -> Tool:
    """The function for a custom tool. Its grammar, if it has one, is shown but not enforced."""
    grammar = input_format.get("grammar")
    syntax = (grammar if isinstance(grammar, dict) else input_format).get("definition")
    hint = f"\nThe input follows this grammar:\n{syntax}" if syntax else ""
    return Tool(name, description + hint, _PARAMETERS)


class InputDecoder:
    """Takes a custom tool's text out of one call's arguments, as they stream."""

    def __init__(self) -> None:
        self._start, self._has_ended = "", False

    def feed(self, arguments: str) -> str:
        """The text in the next part of the arguments, which never ends inside an escape."""
        missing = len(_OPENING) - len(self._start)
        self._start, rest = self._start + arguments[:missing], arguments[missing:]
        if self._start != _OPENING or self._has_ended or not (body := _STRING_BODY.match(rest)):
            return ""
        self._has_ended = body.end() < len(rest)
        return str(json.loads(f'"{body[0]}"'))

    def finish(self, call: ToolCall) -> str:
        """The text that is still due: all of it, if the arguments did not begin with it."""
        if self._start == _OPENING:
            return ""
        text = call.arguments.get("input", call.arguments)
        return text if isinstance(text, str) else json.dumps(text, ensure_ascii=False)
