"""The fields that vLLM, llama.cpp and LM Studio add to OpenAI's chat and text completions."""

import json
import re
from dataclasses import replace
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, model_validator

from inference.core.request import Request, Schema
from inference.processing.grammar import MAX_SCHEMA_LENGTH
from node.api.common.body import Body, refused
from node.api.common.fields import ANY_OBJECT, MAX_STOPS, Count, SamplingBody

_NO_GRAMMARS = "grammars are not supported; send a JSON schema or a regular expression"
_NO_SAMPLER = "this way of sampling is not supported"


def _decoded(schema: Any) -> Any:
    try:
        return json.loads(schema) if isinstance(schema, str) else schema
    except RecursionError as error:
        raise ValueError("is nested too deeply") from error


class StructuredOutputs(Body):
    """The form of the reply: JSON, a match of a regular expression, or one of some texts."""

    json_: Annotated[Schema | None, BeforeValidator(_decoded)] = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = Field(default=None, max_length=MAX_SCHEMA_LENGTH)
    choice: list[str] | None = Field(default=None, min_length=1, max_length=4096)
    grammar: Annotated[Any, refused(_NO_GRAMMARS)] = None
    structural_tag: Annotated[Any, refused(_NO_GRAMMARS)] = None

    @property
    def output_schema(self) -> Schema | None:
        return ANY_OBJECT if self.json_object and self.json_ is None else self.json_

    @property
    def pattern(self) -> str | None:
        if self.choice:
            return "|".join(re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", c) for c in self.choice)
        return self.regex


class VllmBody(SamplingBody):
    """The options of other servers that speak OpenAI's API."""

    min_tokens: Count = 0
    ignore_eos: bool = False
    stop_token_ids: list[Count] = Field(default=[], max_length=MAX_STOPS)
    structured_outputs: StructuredOutputs = StructuredOutputs()
    ttl: float | None = Field(default=None, ge=0)  # LM Studio's idle seconds until unloading.
    return_progress: bool = False  # llama.cpp's: a stream reports the reading of its prompt.
    grammar: Annotated[Any, refused(_NO_GRAMMARS)] = None
    use_beam_search: Annotated[Any, refused(_NO_SAMPLER)] = None
    allowed_token_ids: Annotated[Any, refused("use logit_bias")] = None
    bad_words: Annotated[Any, refused("use logit_bias")] = None
    include_stop_str_in_output: Annotated[Any, refused("stop strings are always left out")] = None
    truncate_prompt_tokens: Annotated[Any, refused("shorten the prompt with /tokenize")] = None
    prompt_logprobs: Annotated[Any, refused("use echo and logprobs on /v1/completions")] = None
    best_of: Annotated[Any, refused("ask for n choices with logprobs, and choose", 1)] = None

    @model_validator(mode="before")
    @classmethod
    def _from_other_names(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        if "best_of" in data and data["best_of"] == data.get("n"):  # Then every choice is returned.
            data = data | {"best_of": None}
        older = {k: data.get(f"guided_{k}") for k in ("json", "regex", "choice", "grammar")}
        older["json"] = older["json"] or data.get("json_schema")
        return data if data.get("structured_outputs") else data | {"structured_outputs": older}

    def extended(self, request: Request) -> Request:
        """`request` with these options. Its own `response_format` comes first."""
        outputs = self.structured_outputs
        if request.schema is None:
            request = replace(request, schema=outputs.output_schema, pattern=outputs.pattern)
        min_tokens = 2**31 if self.ignore_eos else self.min_tokens
        return replace(request, min_tokens=min_tokens, stop_tokens=tuple(self.stop_token_ids))
