"""Tries each field of an SDK's request type on a parser, and sees what becomes of it.

A field is named by its object and its own name, as in `content:tool_use.input`. An object is named
by the field that holds it, and then its `type` or `role` if it has one.
"""

import base64
from collections import defaultdict
from collections.abc import Mapping
from functools import cache
from types import UnionType
from typing import Annotated, Literal, Required, Union, get_args, get_origin

from pydantic import BaseModel
from typing_extensions import get_type_hints, is_typeddict

from inference.core.failures import Failure
from inference.core.request import UNREAD_NOTES

# HEIC, MP4 and M4A files all begin so.
IMAGES = [base64.b64encode(b"\0\0\0\x18ftyp" + end).decode() for end in (b"a", b"b")]
SCALARS = {str: ["a", "b"], int: [1, 2], float: [0.25, 0.5], bool: [True, False]}
# Values for the fields that do not take just any value of their type.
SAMPLES = {
    **dict.fromkeys(("url", "image_url", "data"), IMAGES),
    "audio_url": [f"data:audio/mp4;base64,{file}" for file in IMAGES],
    "sample_rate": [8000, 16000],
    "images": [[image] for image in IMAGES],
    "file_data": [f"data:text/plain;base64,{text}" for text in ("YQ==", "Yg==")],
    "keep_alive": [1, 2],
    "role": ["assistant", "user"],
    "typical_p": [0.5],
}
VERDICTS = ("used", "refused", "ignored")
NOTES = ("is left out: this server cannot read it", *UNREAD_NOTES.values())


@cache
def fields_of(kind):
    """For a TypedDict or a pydantic model: each field's type, and whether it is required."""
    if is_typeddict(kind):
        hints = get_type_hints(kind, include_extras=True)
        return {name: (hint, get_origin(hint) is Required) for name, hint in hints.items()}
    if isinstance(kind, type) and issubclass(kind, BaseModel):
        return {name: (f.annotation, f.is_required()) for name, f in kind.model_fields.items()}
    return None


def shapes(hint):
    """Each type that `hint` allows, and a function that puts a value of it in any lists around."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Required, Annotated):
        yield from shapes(arguments[0])
    elif origin in (Union, UnionType):
        yield from (shape for argument in arguments for shape in shapes(argument))
    elif arguments and origin is not Literal and not issubclass(origin, Mapping):
        for inner, wrap in shapes(arguments[0]):
            yield inner, lambda value, wrap=wrap: [wrap(value)]
    elif hint is not type(None):
        yield hint, lambda value: value


def samples(name, kind):
    if get_origin(kind) is Literal:
        return list(get_args(kind))
    if (fields := fields_of(kind)) is None:
        return SCALARS.get(kind, [{"1": 1}, {"2": 2}])
    # The smallest object of this type.
    needed = (
        key
        for key, (_, required) in fields.items()
        if required or key in ("type", "name", "schema")
    )
    return [{key: values_of(key, fields[key][0])[0] for key in needed}]


def values_of(name, hint):
    kinds = [kind for kind, _ in shapes(hint)]
    if name in SAMPLES and (str in kinds or name != "role") and not all(map(is_typeddict, kinds)):
        return SAMPLES[name]
    return [wrap(value) for kind, wrap in shapes(hint) for value in samples(name, kind)]


def variants(name, kind):
    """The smallest object of `kind`, and then that with each other value of each field."""
    (smallest,) = samples(name, kind)
    yield smallest
    for key, (hint, _) in fields_of(kind).items():
        yield from (smallest | {key: value} for value in values_of(key, hint))


class FieldSurvey:
    """What becomes of each field, and each kind of object, in one type of request.

    It is "used" if, in any place where it may stand, it changes what `observe` makes of a body. It
    is "refused" if it only ever gets a 400, or a note in the prompt, and is otherwise "ignored".
    """

    def __init__(self, kind, base, observe, is_harmless):
        """`base` is a valid body. What is inside a name that `is_harmless` is not surveyed."""
        self._observe, self._is_harmless, self._seen = observe, is_harmless, defaultdict(set)
        self._walk(kind, "request", base, lambda body: body, ())
        self.verdicts = {name: min(seen, key=VERDICTS.index) for name, seen in self._seen.items()}

    def _outcome(self, body):
        """What `observe` makes of `body`, or None if something in it is refused."""
        try:
            outcome = repr(self._observe(body))
        except Failure as failure:
            assert failure.kind.status == 400 and failure.message.startswith(failure.param), body
            return None
        return None if any(note in outcome for note in NOTES) else outcome

    def _record(self, name, outcomes, absent):
        if len({*outcomes, absent} - {None}) > 1:
            self._seen[name].add("used")
        else:
            self._seen[name].add("refused" if None in outcomes else "ignored")

    def _walk(self, kind, label, start, place, parents):
        """Survey the object `start`, of `kind`. `place` puts it in a body."""
        for name, (hint, _) in fields_of(kind).items():
            if label.endswith(f":{start.get(name)}"):  # It is the object's tag.
                continue

            def put(value, name=name):
                return place(start | {name: value})

            field = f"{label}.{name}"
            absent = self._outcome(place({k: v for k, v in start.items() if k != name}))
            objects = [(k, wrap) for k, wrap in shapes(hint) if fields_of(k) and k not in parents]
            if name == "images" or self._is_harmless(field):
                objects = []
            # A field that holds objects is judged by them, unless all are refused.
            walked = [self._descend(name, *each, put, absent, (*parents, kind)) for each in objects]
            if not any(walked):
                self._record(field, [self._outcome(put(v)) for v in values_of(name, hint)], absent)

    def _descend(self, name, kind, wrap, put, absent, parents):
        """Survey an object of `kind` in the field `name`. False if none is accepted."""

        def place(value):
            return put(wrap(value))

        (smallest,) = samples(name, kind)
        tag = smallest.get("type") or smallest.get("role")
        label = f"{name}:{tag}" if tag and tag not in SCALARS[str] else name
        start = next((v for v in variants(name, kind) if self._outcome(place(v))), None)
        if label != name:
            self._record(label, [start and self._outcome(place(start))], absent or "")
        if start is not None and not self._is_harmless(label):
            self._walk(kind, label, start, place, parents)
        return start is not None
