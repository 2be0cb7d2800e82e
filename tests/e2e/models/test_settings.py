"""settings.toml: parsing it, editing it in place, and replicating it between nodes."""

import math
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from node.base.home import cluster_key
from node.base.process import wait_for
from node.settings import document
from node.settings.ledger import DELETED, encoded, settings_of, values_of
from node.settings.names import SettingsIndex
from node.settings.schema import validate
from node.settings.store import SettingsStore
from scripts.dev.checkpoints import NEVER_END
from tests.support.commands import command
from tests.support.nodes import Nodes, complete, send

FILE = """\
version = 1  # mine

[models."org/a.1"]
# Hot, for stories.
temperature = 1.5  # really
profiles.exact.top_k = 1

[aliases]
fast = "org/a.1"

[models.b]
ttl = "10m"
template_arguments = { enable_thinking = false }
"""
TEMPERATURE = ("models", "org/a.1", "temperature")
KEYS = [
    TEMPERATURE,
    ("models", "org/a.1", "top_p"),
    ("models", "org/a.1", "profiles", "exact", "min_p"),
    ("models", "org/a.1", "profiles", "new", "min_p"),
    ("models", "org/a.1", "template_arguments", "x"),
    ("models", "b", "template_arguments", "x"),
    ("models", "c", "ttl"),
]
CHANGES = st.tuples(st.sampled_from(KEYS), st.sampled_from(["0.5", "1", DELETED]))


@pytest.fixture
def store(tmp_path):
    made = SettingsStore(tmp_path)
    made.path.write_text(FILE)
    made.sync((), {})
    return made


@pytest.mark.parametrize("text", [FILE, "\ufeff" + FILE, FILE.replace("\n", "\r\n"), FILE.strip()])
def test_a_file_is_read_however_it_was_saved(tmp_path, text):
    store = SettingsStore(tmp_path)
    store.path.write_bytes(text.encode())
    found = settings_of(store.sync((), {("models", "b", "pin"): "true"}))
    assert (found.models["b"].ttl, found.models["b"].pin) == (600, True)
    assert found.models["org/a.1"].sampling == {"temperature": 1.5}
    assert found.aliases == {"fast": "org/a.1"}
    assert "laid out anew" not in store.path.read_text()


def test_a_number_in_quotes_is_the_number(store):
    quoted = 'context = " 32768 "\ntop_p = "0.5"\npin = "True"\ntemplate_arguments.n = "1"\n'
    store.path.write_text(f'version = "1"\n[models.b]\n{quoted}')
    found = settings_of(store.sync((), {})).models["b"]
    assert (found.context, found.top_p, found.pin) == (32768, 0.5, True)
    assert found.template_arguments == {"n": "1"}


@given(st.lists(CHANGES, max_size=6))
def test_rewriting_stores_the_new_values_and_keeps_comments(changes):
    text, values = FILE, dict(document.read(FILE))
    for key, value in changes:
        values = {k: v for k, v in (values | {key: value}).items() if v != DELETED}
        text = document.rewritten(text, values)
        assert document.read(text) == values
    assert {"version = 1  # mine", "# Hot, for stories."} <= set(text.splitlines())


@pytest.mark.parametrize(
    ("right", "wrong", "logged"),
    [
        ("temperature = 1.5", "temperature = 1,5", "line 5"),
        ("temperature = 1.5", "temprature = 1.5", "no such setting (at line 5)"),
        ("temperature = 1.5", "temperature = 15", "less than or equal to 2 (at line 5)"),
        ("top_k = 1", "top_k = true", "line 6"),
        ('"10m"', '"soon"', 'or "never" (at line 12)'),
        ('"10m"', "nan", "line 12"),
        ('fast = "org/a.1"', 'fast = "a"\nfast = "b"', "line 10"),
        ('"org/a.1"]', "a.1]", "needs quotes"),
        ("version = 1", "version = 2", "`version = 1` (at line 1)"),
        ("false }\n", "[", "line 13"),
        ("= false", "= 2026-01-01", "line 13"),
        ("temperature", "temprature", "nearest is 'temperature'. The line reads: temprature = 1.5"),
        ("[models.b]", "[model.b]", "(at line 11). The nearest is 'models'"),
        ("[aliases]", "[alias]", "(at line 8). The nearest is 'aliases'"),
        ("profiles.", "profile.", "(at line 6). The nearest is 'profiles'"),
        ("top_k = 1", "pin = true", "belongs in a model's own table"),
        ('"10m"', "\u201c10m\u201d", "smart quotes"),
        ("ttl =", "ttl\xa0=", "non-breaking space (U+00A0)"),
        ("= false", "= False", "Write false, in lower case (at line 13)"),
        ("top_k = 1", "context = 32k", "32k is not a number. Write it in full, like 32768"),
        ("top_k = 1", 'context = "32k"', "32k is not a number"),
        ("top_k = 1", "context = 32,768", "Use no separators"),
        ('"10m"', "10m", '10m needs quotes, like "10m"'),
        ('"10m"', '"10m', "a quote is not closed"),
        ("ttl =", "ttl:", "name = value"),
        ('"org/a.1"]', "org/a]", "needs quotes"),
    ],
)
def test_a_broken_file_is_left_alone_and_loses_nothing(store, caplog, right, wrong, logged):
    before = values_of(store.sync((), {}))
    store.path.write_text(broken := FILE.replace(right, wrong))
    restarted, meanwhile = SettingsStore(store.path.parent), {("aliases", "new"): '"b"'}
    assert values_of(restarted.sync((), meanwhile)) == before | meanwhile
    assert logged in caplog.text
    assert store.path.read_text() == broken

    store.path.write_text(FILE.replace("1.5", "0.5"))
    assert values_of(restarted.sync((), {})) == before | meanwhile | {TEMPERATURE: "0.5"}
    assert 'new = "b"' in store.path.read_text()
    assert restarted.problem is None


@pytest.mark.parametrize("lose", [Path.unlink, lambda path: path.write_text("")])
def test_a_missing_or_empty_file_is_made_again(store, lose):
    lose(store.path)
    store.sync((), {})
    assert document.read(store.path.read_text()) == document.read(FILE)


def test_a_linked_file_stays_a_link_and_keeps_its_mode(store, tmp_path):
    real = store.path.rename(tmp_path / "dotfile")
    real.chmod(0o640)
    store.path.symlink_to(real)
    store.sync((), {TEMPERATURE: "0.25"})
    assert "temperature = 0.25  # really" in real.read_text()
    assert real.stat().st_mode & 0o777 == 0o640


def test_nodes_that_share_a_home_lose_none_of_each_others_changes(tmp_path):
    def change(index):
        SettingsStore(tmp_path).sync((), encoded({("aliases", f"a{index}"): "m"}))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(change, range(16)))
    assert len(document.read((tmp_path / "settings.toml").read_text())) == 16


@settings(max_examples=20)
@given(st.lists(st.tuples(st.integers(0, 2), CHANGES), max_size=6), st.permutations(range(3)))
def test_nodes_that_were_apart_agree_on_the_newest_of_each_value(changes, order):
    with tempfile.TemporaryDirectory() as folder:
        stores = [SettingsStore(Path(folder, str(index))) for index in range(3)]
        for index, (key, value) in changes:
            stores[index].sync((), {key: value})
        ledger = ()
        for index in order * 2:
            ledger = stores[index].sync(ledger, {})
        newest = {k: v for k, v in dict(change for _, change in changes).items() if v != DELETED}
        assert [document.read(store.path.read_text()) for store in stores] == [newest] * 3


def test_a_models_table_may_go_by_any_of_its_names():
    tables = {"tiny": {"ttl": 1}, "T": {"ttl": 2, "pin": True}, "TINY:cold": {"temperature": 0}}
    aliases = {"t": "tiny", "*": "tiny"}
    index = SettingsIndex(
        validate({"aliases": aliases, "models": tables | {"x": {"top_k": 1}}}), {"tiny"}
    )
    found = index.of("tiny")
    assert (found.ttl, found.sampling, index.pinned()) == (1, {}, ["tiny"])
    assert found.profiles["cold"].sampling == {"temperature": 0}
    assert index.warnings == ["""[models."x"] is unused: no node has 'x'."""]


def test_a_damaged_ledger_is_made_again_from_the_file(store):
    store.path.with_name("settings.ledger.json").write_text("{")
    assert values_of(store.sync((), {})) == document.read(FILE)


def test_never_is_an_endless_ttl(store):
    ledger = store.sync((), encoded({("models", "b", "ttl"): math.inf}))
    assert settings_of(ledger).models["b"].ttl == math.inf


@pytest.fixture(scope="module")
def two_homes(tmp_path_factory, model_dir):
    """Two nodes with a home each, then their settings files. Only the first node has models."""
    folder = tmp_path_factory.mktemp("apart")
    homes = [folder / "one", folder / "two"]
    cluster_key(homes[0])
    shutil.copytree(*homes)
    with Nodes(folder) as nodes:
        started = nodes.start("--model-dir", model_dir, home=homes[0]), nodes.start(home=homes[1])
        for node in started:
            node.wait_for_members(2)
        yield *started, *(home / "settings.toml" for home in homes)


def patch(node, **tables):
    return send(node, "/v1/settings", tables, method="PATCH")


def test_an_edit_on_one_node_holds_on_the_other(two_homes):
    _, two, file, other_file = two_homes
    file.write_text(file.read_text() + "\n[models.gone]  # mine\nttl = inf\n")
    wait_for(lambda: two.ask("/v1/settings")["models"].get("gone") == {"ttl": "never"}, "the edit")
    other_file.write_text(other_file.read_text().replace("ttl = inf", ""))
    wait_for(lambda: "ttl = inf" not in file.read_text(), "the deletion")
    assert "# mine" in file.read_text()


def test_mistakes_on_one_node_are_reported_on_the_other(two_homes):
    one, two, file, other_file = two_homes

    def status():
        return command("status", home=other_file.parent).stdout

    patch(one, models={"tiyn": {"top_k": 1}})
    assert "no node has 'tiyn'. Did you mean 'tiny'?" in status()
    patch(one, models={"tiyn": None})
    good = file.read_text()
    file.write_text(good + "\n[models.long]\ncontext = 32k\n")
    wait_for(lambda: "of n1 is not in use: 32k is not a number" in status(), "the problem")
    _, refusal = send(two, "/v1/completions", {"model": "fast", "prompt": "a"})
    assert "The line reads: context = 32k" in refusal["error"]["message"]
    file.write_text(good)


def test_aliases_and_profiles_shape_requests_on_any_node(two_homes):
    one, two, *_ = two_homes
    tiny = {"max_tokens": 3, "temperature": 2, "profiles": {"exact": {"temperature": 0}}}
    tiny["profiles"]["short"] = {"context": 8}
    assert patch(one, aliases={"claude-*": "Tiny:exact", "t": "tiny"}, models={"T": tiny})[0] == 200

    body = {"model": "anthropic/claude-x", "prompt": "Once", **NEVER_END}
    chat = body | {"messages": [{"role": "user", "content": "Hi"}]}
    assert two.ask("/v1/chat/completions", chat)["usage"]["completion_tokens"] == 3
    greedy = complete(two, "T:latest")  # The client's own temperature, 0, wins.
    assert complete(two, "claude-x", temperature=None) == greedy
    assert complete(two, "tiny", temperature=None, seed=1) != greedy
    assert len(two.ask("/v1/cluster")["placements"]) == 1

    _, refusal = send(two, "/v1/completions", body | {"model": "t:short", "prompt": [5] * 9})
    assert refusal["error"]["code"] == "context_length_exceeded"
    status, refusal = send(two, "/v1/completions", body | {"model": "tiny:exakt"})
    assert (status, "'exact'" in refusal["error"]["message"]) == (404, True)
    listed = {entry["id"]: entry for entry in two.ask("/v1/models")["data"]}
    assert list(listed) == ["long", "tiny", "t", "tiny:exact", "tiny:short"]
    assert (listed["tiny:short"]["alias_of"], listed["tiny:short"]["context"]) == ("tiny", 8)

    patch(two, aliases=None, models={"T": None})
    assert send(one, "/v1/completions", body | {"model": "t"})[0] == 404


@pytest.mark.parametrize(
    ("tables", "param"),
    [
        ({"models": {"m": {"top_p": 7}}}, "models.m.top_p"),
        ({"models": {"m": {"pin": "yes"}}}, "models.m.pin"),
        ({"models": {"m": {"heat": None}}, "alias": {"a": "b"}}, "alias"),
        ({"models": {"m": 1}}, "models.m"),
        ({"models": {"m": {"template_arguments": {"a": [None]}}}}, "models.m.template_arguments.a"),
        ({"aliases": {"a": " "}}, "aliases.a"),
    ],
)
def test_a_bad_change_is_refused_by_name(two_homes, tables, param):
    before = two_homes[0].ask("/v1/settings")
    status, refusal = patch(two_homes[0], **tables)
    assert (status, refusal["error"]["param"]) == (400, param)
    assert two_homes[0].ask("/v1/settings") == before
