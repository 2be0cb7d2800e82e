"""Options that chat completions and responses share. The two differ by one level of nesting."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from inference.core.request import Schema, ToolChoice
from node.api.common.body import Body
from node.api.common.fields import ANY_OBJECT, MAX_TOOLS, Limit

_CHOICE_TYPES = (None, "function", "custom", "allowed_tools", "required", "any", "tool")


def unnested(*keys: str) -> Any:
    """A validator that copies the fields of the objects under `keys` up to the top level."""

    def lift(data: Any) -> Any:
        for key in keys:
            if isinstance(data, dict) and isinstance(data.get(key), dict):
                data = data | {
                    name: value for name, value in data[key].items() if value is not None
                }
        return data

    return model_validator(mode="before")(staticmethod(lift))


class Format(Body):
    """The format of the reply: free text, any JSON object, or JSON that follows a schema."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    schema_: Schema | None = Field(default=None, alias="schema")
    strict: bool = False
    _lift = unnested("json_schema")

    @model_validator(mode="after")
    def _has_schema(self) -> "Format":
        if self.type == "json_schema" and self.schema_ is None:
            raise ValueError("json_schema needs a schema")
        return self

    @property
    def output_schema(self) -> Schema | None:
        if self.type == "text":
            return None
        return ANY_OBJECT if self.schema_ is None else self.schema_


class Effort(Body):
    """Whether, and how much, the model reasons before it answers."""

    effort: str | None = None
    enabled: bool | None = None
    max_tokens: Limit = None  # OpenRouter's name for a thinking budget.


class Named(Body):
    """A tool, referred to by its name."""

    name: str = ""
    _lift = unnested("function", "custom")


class Chosen(Named):
    """A tool choice: a mode, one tool that must be called, or a list of allowed tools."""

    mode: Literal["auto", "none", "required", "any"] = "required"
    tools: list[Named] = Field(default=[], max_length=MAX_TOOLS)
    _lift_list = unnested("allowed_tools")

    def choice(self, *, parallel: bool) -> ToolChoice:
        if self.name:
            return ToolChoice("required", (self.name,), parallel=False)
        names = tuple(tool.name for tool in self.tools if tool.name)
        return ToolChoice("required" if self.mode == "any" else self.mode, names, parallel)


def _as_object(choice: Any) -> Any:
    if isinstance(choice, dict) and choice.get("type") in ("auto", "none"):
        choice = choice["type"]
    if isinstance(choice, dict) and choice.get("type") not in _CHOICE_TYPES:
        raise ValueError(f"a tool of type {str(choice['type'])[:40]!r} cannot be called here")
    return {"mode": choice} if isinstance(choice, str) else choice


Choice = Annotated[Chosen, BeforeValidator(_as_object, json_schema_input_type=str | Chosen)]
AUTO = Chosen(mode="auto")
