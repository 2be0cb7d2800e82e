"""Resolving the model names that clients send."""

import pytest

from inference.core.failures import Failure
from node.settings.names import Named, Names

NAMES = Names(
    ids=["tiny", "Org/Big", "twin", "Twin"],
    aliases={
        "fast": "TINY",
        "coder": "org/big:precise",
        "llama3:8b": "fast",
        "claude-haiku-*": "fast",
        "claude-*": "coder",
        "far": "someone/else",
        "hen": "egg",
        "egg": "hen",
    },
    default="twin",
)


@pytest.mark.parametrize(
    ("name", "model", "profile"),
    [
        (" Tiny ", "tiny", None),
        ("Twin", "Twin", None),
        ("tiny:latest", "tiny", None),
        ("FAST:warm", "tiny", "warm"),
        ("tiny:warm:latest", "tiny", "warm"),
        ("coder", "Org/Big", "precise"),
        ("coder:warm", "Org/Big", "warm"),
        ("llama3:8b", "tiny", None),
        ("openai/tiny", "tiny", None),
        ("ollama_chat/fast:latest", "tiny", None),
        ("anything/org/big:warm", "Org/Big", "warm"),
        ("far", "someone/else", None),
        ("openai/someone/else", "someone/else", None),
        ("claude-haiku-4-5", "tiny", None),
        ("anthropic/Claude-Opus-4", "Org/Big", "precise"),
        ("gpt-4o", "twin", None),
        ("openai/gpt-5-codex", "twin", None),
        ("https://huggingface.co/org/big", "Org/Big", None),
        ("hf.co/org/big:warm", "Org/Big", "warm"),
        (" https://huggingface.co/a/tiny/tree/main/ ", "a/tiny", None),
        ("huggingface.co/a/b/blob/main/config.json", "a/b", None),
        ("https://www.huggingface.co/a/b?library=mlx#use", "a/b", None),
        # These are real repos, or mistakes: another model must not answer for them.
        ("someone/tiny", "someone/tiny", None),
        ("openai/gpt-oss-20b", "openai/gpt-oss-20b", None),
        ("openai/whisper-tiny", "openai/whisper-tiny", None),
        ("someone/claude-like", "someone/claude-like", None),
        ("tinny", "tinny", None),
        ("/org/big", "/org/big", None),
    ],
)
def test_a_name_resolves_to_a_model_and_profile(name, model, profile):
    assert NAMES.find(name) == Named(model, profile)


def test_the_error_for_an_alias_cycle_lists_it():
    with pytest.raises(Failure, match="'hen' -> 'egg' -> 'hen'"):
        NAMES.find("hen")


@pytest.mark.parametrize(
    ("path", "cause"), [("a/b/tree/4bit", "not '4bit'"), ("datasets/a/b", "not a model's page")]
)
def test_a_url_never_stands_for_other_files_than_it_shows(path, cause):
    with pytest.raises(Failure, match=cause):
        NAMES.find(f"https://huggingface.co/{path}")


def test_a_catch_all_alias_leaves_models_and_repos_alone():
    names = Names(["tiny", "long"], {"*": "tiny"})
    found = [names.find(name).model for name in ("whatever", "long", "org/name")]
    assert found == ["tiny", "long", "org/name"]


def test_the_aliases_that_need_a_model_or_another_alias():
    aliases = {"a": "TINY", "b": "tiny:fast", "c": "B:latest", "d": "long", "x": "y", "y": "x"}
    names = Names(["tiny", "long"], aliases)
    assert names.dependents("tiny") == ["a", "b", "c"]
    assert names.dependents("b") == ["c"]
    assert names.dependents("c") == names.dependents("x") == []
    assert names.alias_named("C:LATEST") == "c"
    assert (names.find("c").name, names.find("a").name) == ("tiny:fast", "tiny")
