"""The viewer against real nodes."""

import json
import re
import shutil
from urllib.error import HTTPError

import pytest
from tokenizers import pre_tokenizers

from node.base.home import cluster_key
from node.base.process import wait_for
from tests.support.browser import Tab, expect, launch
from tests.support.commands import command
from tests.support.hub import Hub
from tests.support.models import LLAMA
from tests.support.nodes import chunks, cluster, endless, send

NAME = '<img src=x onerror="alert(1)">'
MODEL = "<b id=x>m&amp;"
MARKUP = "**bold** <script>alert(2)</script> <img src=x onerror=alert(3)> "
MARKUP_TOKEN = LLAMA["vocab_size"] - 1
REPO = "org/far"
PHONE = {"width": 360, "height": 640}


@pytest.fixture(scope="module")
def markup_dir(tmp_path_factory, make_model):
    """Holds a model with markup for a name, and for one of its tokens. Nothing else can chat."""
    root = tmp_path_factory.mktemp("markup")
    path = make_model(root / MODEL, LLAMA | {"max_position_embeddings": 100_000}) / "tokenizer.json"
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    ((spelling, _),) = splitter.pre_tokenize_str(MARKUP)
    path.write_text(path.read_text().replace(f'"Ġw{MARKUP_TOKEN}"', json.dumps(spelling)))
    base = shutil.copytree(root / MODEL, root / "base") / "tokenizer_config.json"
    base.write_text(json.dumps(json.loads(base.read_text()) | {"chat_template": None}))
    (root / "away").symlink_to(root / "unmounted")
    return root


@pytest.fixture(scope="module")
def browser(pytestconfig, markup_dir, pair):
    # Models are made first: asyncio.run cannot run beside Playwright.
    with launch(pytestconfig) as started:
        yield started


@pytest.fixture
def tab(browser):
    with browser.new_context() as context:
        yield Tab(context)


@pytest.fixture
def hub(tiny):
    with Hub() as started:
        started.repos[REPO] = tiny
        yield started


@pytest.mark.slow
def test_the_page_follows_a_cluster(tab, nodes, markup_dir, hub):
    def start(name, home):
        options = ("--model-dir", markup_dir, "--min-nodes", 2, "--key", cluster_key(nodes.home))
        home = nodes.folder / home
        return nodes.start(*options, name=name, home=home, environment=hub.environment())

    page, first = tab.page, start("first", "home1")
    page.goto(first.url)
    expect(page.locator(".node .name")).to_have_text(["first"])
    expect(page.locator("#caption")).to_contain_text("node invite")

    second = start(NAME, "home2")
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

    page.set_viewport_size(PHONE)
    tab.add_chat_fields(logit_bias={MARKUP_TOKEN: 100}, max_tokens=90_000)
    page.get_by_label("Message").fill("Go on")
    tab.button("Send").dblclick()
    expect(page.locator(".markdown").last).to_contain_text(MARKUP.replace("*", "") * 20)
    expect(page.locator(".ring.flowing")).to_have_count(1)
    expect(page.locator(".step tbody tr")).to_have_count(2)
    for following in (tab.button("Stop"), page.locator(".stats").last):
        expect(following).to_be_in_viewport(ratio=0.99)
    tab.button("Stop").click()
    expect(page.locator(".stats").last).to_contain_text("stopped")
    wait_for(lambda: not any(n["sequences"] for n in cluster(first)["nodes"]), "the reply to end")
    expect(page.locator("main :is(img, script, b)")).to_have_count(0)

    tab.button(f"Pin {MODEL}").click()
    expect(tab.button(f"Unpin {MODEL}")).to_be_visible()
    check_that_replies_are_ended_only_on_purpose(tab, second)
    assert (tab.errors, len(tab.loads)) == ([], 1)
    assert all(request.url.startswith(first.url) for request in tab.requests)

    check_a_download_that_is_cancelled_and_fails(tab, first, second, hub, nodes.home)
    check_what_is_not_listed(tab, second)
    loads, tab.errors[:] = len(tab.loads), []  # The browser logs each refusal as an error.
    tab.button(f"Load {MODEL}").click()
    expect(page.locator(".ring.ready .hop")).to_have_count(2)

    second.stop()
    expect(page.locator(".node .name")).to_have_text(["first"])
    expect(page.locator(".rtt")).to_have_count(0)
    assert (tab.errors, len(tab.loads)) == ([], loads)


def check_that_replies_are_ended_only_on_purpose(tab, other_node):
    second_click = "button => button.dispatchEvent(new MouseEvent('click', {detail: 2}))"
    with endless(other_node, MODEL):
        tab.button(f"Unload {MODEL}").click()
        tab.button(f"Unload now {MODEL}").click()
        tab.page.once("dialog", lambda dialog: dialog.accept())
        tab.button(f"Unload now {MODEL}").evaluate(second_click)
        assert tab.posted("/unload") == [{"model": MODEL}]
        tab.button(f"Unload now {MODEL}").click()
        expect(tab.page.locator(".stage")).to_have_count(0)


def check_a_download_that_is_cancelled_and_fails(tab, first, second, hub, home):
    """It ends on the page of `first`, with the model removed."""

    def send_weights(*faults):
        answers = list(faults)
        hub.inject_fault = lambda repo, name, start: answers.pop(0) if start > 8 else None

    page = tab.page
    row = page.locator(f"[data-model='{REPO}']")
    states = row.locator(".copies .tag")  # By name: the second node, then the first.
    send_weights("break", (429, {"Retry-After": 600}))
    page.get_by_label("Model id").fill(f"https://huggingface.co/{REPO}/tree/main")
    tab.button("Download").click()
    expect(row).to_contain_text("Hugging Face is limiting requests")
    expect(states).to_have_text(["none", "downloading"])
    tab.button(f"Cancel {REPO}").click()
    expect(row.locator(".answer")).to_have_text(f"The download of {REPO} was cancelled.")
    expect(row.locator(".answer")).to_be_in_viewport(ratio=0.99)
    expect(states).to_have_text(["none", "partial"])
    expect(page.locator("#models-error")).to_be_hidden()

    send_weights((400, {}))
    tab.button(f"Download the rest {REPO}").click()
    expect(states).to_have_text(["none", "failed"])
    listed = command("models", "--url", second.url, home=home).stdout
    assert re.search(rf"{REPO} +none +failed, [\d.]+ kB of [\d.]+ [kM]B, removable", listed), listed
    assert f"The download of {REPO} failed on first." in listed and "away on first was" in listed
    page.goto(second.url)
    expect(states).to_have_text(["none", "failed"])
    expect(row).to_contain_text("downloading from Hugging Face failed")

    command("rm", REPO, "--url", first.url, home=home)
    expect(row).to_have_count(0, timeout=30_000)  # Before the page would ask again by itself.
    page.goto(first.url)
    send_weights((400, {}), None)
    assert command("pull", REPO, "--url", first.url, home=home).exit_code == 1
    tab.button(f"Retry {REPO}").click()
    expect(states).to_have_text(["none", "whole"])
    expect(page.locator("#disks")).to_contain_text(re.compile(r"take [\d.]+ [kM]B on first\."))
    expect(row.locator("button", has_text="Download")).to_have_count(0)
    tab.confirm(f"Remove {REPO}")
    expect(row).to_contain_text("Removed")
    expect(row).to_be_focused()


def check_what_is_not_listed(tab, other_node):
    page = tab.page
    expect(page.get_by_label("Passed over")).to_contain_text(
        "away on first was passed over. It is a"
    )
    expect(page.locator("[data-model=base]")).to_contain_text("would fit")
    expect(page.locator("option")).to_have_text([MODEL])
    send(other_node, "/v1/settings", {"models": {"gone": {"pin": True}}}, method="PATCH")
    pin = page.locator("[data-model=gone] .tag", has_text="pinned")
    expect(pin).to_have_count(1, timeout=30_000)
    tab.button("Unpin gone").click()
    expect(page.locator("[data-model=gone]")).to_have_count(0)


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
