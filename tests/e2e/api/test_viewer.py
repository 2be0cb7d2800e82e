"""The viewer against real nodes."""

import json
import re
from urllib.error import HTTPError

import pytest
from playwright.sync_api import expect
from tokenizers import pre_tokenizers

from node.base.process import wait_for
from tests.support.browser import Tab, chromium
from tests.support.models import LLAMA
from tests.support.nodes import chunks, cluster

NAME = '<img src=x onerror="alert(1)">'
MODEL = "<b id=x>m&amp;"
MARKUP = "**bold** <script>alert(2)</script> <img src=x onerror=alert(3)> "
MARKUP_TOKEN = LLAMA["vocab_size"] - 1


@pytest.fixture(scope="module")
def markup_dir(tmp_path_factory, make_model):
    """Holds a model with markup for a name, and for one of its tokens."""
    root = tmp_path_factory.mktemp("markup")
    path = make_model(root / MODEL, LLAMA | {"max_position_embeddings": 100_000}) / "tokenizer.json"
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    ((spelling, _),) = splitter.pre_tokenize_str(MARKUP)
    path.write_text(path.read_text().replace(f'"Ġw{MARKUP_TOKEN}"', json.dumps(spelling)))
    return root


@pytest.fixture(scope="module")
def browser(markup_dir, pair):  # Models are made first: asyncio.run cannot run beside Playwright.
    with chromium() as started:
        yield started


@pytest.fixture
def tab(browser):
    with browser.new_context() as context:
        yield Tab(context)


def test_the_page_follows_a_cluster_without_a_reload(tab, nodes, markup_dir):
    page, options = tab.page, ("--model-dir", markup_dir, "--min-nodes", 2)
    first = nodes.start(*options, name="first")
    page.goto(first.url)
    expect(page.locator(".node .name")).to_have_text(["first"])
    expect(page.locator("#caption")).to_contain_text("node invite")

    second = nodes.start(*options, name=NAME)
    expect(page.locator(".node .name")).to_have_text([NAME, "first"])
    expect(page.locator(".rtt")).to_have_text(re.compile(r"[\d.]+ m?s"))

    tab.button(f"Load {MODEL}").click()
    expect(page.locator(".ring.ready .hop")).to_have_count(2)
    (placement,) = cluster(first)["placements"]
    cut = placement["stages"][1]["layers"][0]
    expect(page.locator(".layers")).to_have_text([re.compile(rf"layers? {n}") for n in (0, cut)])
    expect(page.locator(".stage .of")).to_have_text([MODEL, MODEL])

    tab.add_chat_fields(logit_bias={MARKUP_TOKEN: 100}, max_tokens=3)
    tab.send_message(NAME)
    stats = re.compile(r"first token [\d.]+ m?s · [\d.]+ tokens/s · 3 tokens")
    expect(page.locator(".stats")).to_have_text(stats)
    expect(page.locator(".markdown")).to_have_text(MARKUP.replace("*", "") * 3)
    expect(page.locator(".markdown strong")).to_have_count(3)
    expect(page.locator(".user")).to_have_text(NAME)

    tab.add_chat_fields(logit_bias={MARKUP_TOKEN - 1: 100}, max_tokens=90_000)
    tab.send_message("Go on")
    expect(page.locator(".markdown").last).to_contain_text(f"w{MARKUP_TOKEN - 1}")
    expect(page.locator(".ring.flowing")).to_have_count(1)
    expect(page.locator(".step tbody tr")).to_have_count(2)
    tab.button("Stop").click()
    expect(page.locator(".stats").last).to_contain_text("stopped")
    wait_for(lambda: not any(n["sequences"] for n in cluster(first)["nodes"]), "the reply to end")
    expect(page.locator("main :is(img, script, b)")).to_have_count(0)

    tab.button(f"Pin {MODEL}").click()
    expect(tab.button(f"Unpin {MODEL}")).to_be_visible()
    tab.button(f"Unload {MODEL}").click()
    expect(page.locator(".stage")).to_have_count(0)
    tab.button(f"Load {MODEL}").click()
    expect(page.locator(".ring.ready .hop")).to_have_count(2)

    second.stop()
    expect(page.locator(".node .name")).to_have_text(["first"])
    expect(page.locator(".rtt")).to_have_count(0)
    assert (tab.errors, len(tab.loads)) == ([], 1)
    assert all(request.url.startswith(first.url) for request in tab.requests)


def test_the_page_asks_for_the_key_and_outlives_its_node(tab, nodes):
    page, node = tab.page, nodes.start("--api-key", "sésame")
    page.goto(node.url)
    expect(page.get_by_role("status")).to_have_text("Key required")
    expect(page.locator("main")).to_be_hidden()
    page.keyboard.type("wrong\n")
    expect(page.locator("#key-error")).to_have_text("That key was not accepted.")
    page.keyboard.type(" sésame \n")
    expect(page.locator("#model-list")).to_contain_text("No models yet")

    node.stop()
    expect(page.get_by_text("This node does not answer.")).to_be_visible()
    nodes.start("--api-key", "sésame", "--port", node.url.rpartition(":")[2], name="again")
    expect(page.locator(".node .name")).to_have_text(["again"])
    expect(page.get_by_text("This node does not answer.")).to_be_hidden()

    tab.button("Forget key").click()
    expect(page.get_by_role("status")).to_have_text("Key required")


def test_refusals_are_shown_and_typing_is_kept(tab, pair):
    page = tab.page
    page.goto(pair[0].url)
    page.get_by_label("Model id").fill(" tinny ")
    page.keyboard.press("Enter")
    expect(page.locator("#models-error")).to_contain_text("'tinny'")
    expect(page.get_by_label("Model id")).to_have_value(" tinny ")

    page.get_by_label("Model to chat with").select_option("tiny")
    tab.send_message("x" * 600)
    expect(page.locator("#chat-error")).to_contain_text("512")
    expect(page.get_by_label("Message")).to_have_value("x" * 600)
    expect(page.locator("article")).to_have_count(0)


def test_the_stream_repeats_the_cluster(pair):
    with pair[0].open("/v1/cluster/events") as response:
        assert response.headers["Content-Type"] == "text/event-stream"
        states = chunks(response)
        assert [len(next(states)["nodes"]) for _ in range(2)] == [2, 2]


def test_only_the_pages_files_are_served(pair):
    with pair[0].open("/") as response:
        assert "default-src 'none'" in response.headers["Content-Security-Policy"]
    for path in ("/viewer/..%2Fapp.py", "/viewer/vendor", "/viewer/missing.js"):
        with pytest.raises(HTTPError, match="404"):
            pair[0].open(path)
