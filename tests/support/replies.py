"""Runs the reply parser over a model's text, and gives its result in a form that suits a table."""

import json

from inference.core.request import ToolCall
from inference.processing.call_parser import CallArguments, CallStart
from inference.processing.reply_parser import ReplyParser, ReplySection, initial_section


def read_reply(reply_format, chunks, tools, *, prompt="", truncated=False, is_json=False):
    """A list of content, (reasoning) in brackets, and calls as (name, arguments).

    The arguments of a call that broke off are the text that was streamed for them.
    """
    section = initial_section(prompt, reply_format)
    unmarked = () if is_json else [tool.name for tool in tools]
    parser = ReplyParser(reply_format, section, tools, is_json=is_json, unmarked=unmarked)
    parts = [part for chunk in chunks for part in parser.feed(chunk)]
    runs = []  # Each is a section or a tool's name, and then its text or its arguments.
    for part in parts + parser.finish(truncated=truncated):
        match part:
            case CallStart(_, name):
                runs.append([name, ""])
            case CallArguments(text):
                runs[-1][1] += text
            case ToolCall(_, name, arguments):
                assert (name, arguments) == (runs[-1][0], json.loads(runs[-1][1]))
                runs[-1][1] = arguments
            case (section, text) if runs and runs[-1][0] is section:
                runs[-1][1] += text
            case (section, text) if text:
                runs.append([section, text])
    shown = {ReplySection.CONTENT: "{}", ReplySection.REASONING: "({})"}
    return [shown[kind].format(value) if kind in shown else (kind, value) for kind, value in runs]
