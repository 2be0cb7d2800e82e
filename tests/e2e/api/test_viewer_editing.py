"""The viewer's editor, its search and its stored chat, against real nodes and a local hub."""

import re
import shutil

import pytest
from PIL import Image

from node.settings.schema import ModelSettings
from scripts.dev.checkpoints import NEVER_END
from tests.e2e.api.test_viewer_panels import cluster_of
from tests.e2e.models.test_store import start_with_own_homes
from tests.support.browser import Tab, expect, launch
from tests.support.commands import command
from tests.support.hub import Hub
from tests.support.nodes import Nodes, send

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def hub():
    with Hub() as started:
        yield started


@pytest.fixture(scope="module")
def duo(tmp_path_factory, hub, model_dir):
    with Nodes(tmp_path_factory.mktemp("duo")) as nodes:
        options = "--model-dir", model_dir, "--memory", "30MB", "--min-nodes", 2
        yield start_with_own_homes(nodes, hub, 2, *options)


@pytest.fixture(scope="module")
def browser(pytestconfig, duo):
    # Models are made first: asyncio.run cannot run beside Playwright.
    with launch(pytestconfig) as started:
        yield started


@pytest.fixture
def tab(browser, duo):
    with browser.new_context() as context:
        tab = Tab(context)
        tab.page.goto(duo[0].url)
        yield tab
        # The browser logs each refusal as an error.
        assert [error for error in tab.errors if "Failed to load resource" not in error] == []


def field(tab, label):
    return tab.page.locator(f"#editor [aria-label='{label}']")


def save(tab, outcome="Saved on every live node."):
    tab.button("Save").click()
    expect(tab.page.locator("#editor footer")).to_contain_text(outcome)


def change(node, tables):
    assert send(node, "/v1/settings", tables, method="PATCH")[0] == 200


def test_a_models_settings_are_edited_beside_someone_else(tab, duo):
    def stored():
        return duo[1].ask("/v1/settings")["models"]["tiny"]

    page = tab.page
    change(duo[1], {"models": {"tiny": {"template_arguments": {"old": 1}, "top_k": 5}}})
    tab.button("Settings of tiny").click()
    names = [name for name in ModelSettings.model_fields if name != "profiles"]
    expect(page.locator(".fields code")).to_have_text(names)

    field(tab, "temperature").fill("3")
    save(tab, "models.tiny.temperature: Input should be less than or equal to 2.")
    expect(field(tab, "temperature")).to_be_focused()
    field(tab, "temperature").fill("0.5")
    field(tab, "template_arguments").fill("{oops")
    save(tab, "template_arguments: write JSON")
    field(tab, "template_arguments").fill(f'{{"note": "{MARKUP}"}}')
    field(tab, "top_k").fill("")
    field(tab, "ttl").fill("10m")
    field(tab, "pin").select_option("false")
    field(tab, "New profile").fill("terse")
    tab.button("Add profile").click()
    field(tab, "max_tokens of terse").fill("4")
    change(duo[1], {"models": {"tiny": {"top_p": 0.9}}})  # No conflict: it is another value.
    save(tab)
    assert stored() == {
        "temperature": 0.5,
        "top_p": 0.9,
        "ttl": 600,
        "pin": False,
        "template_arguments": {"note": MARKUP},
        "profiles": {"terse": {"max_tokens": 4}},
    }
    expect(field(tab, "top_p")).to_have_value("0.9")

    field(tab, "temperature").fill("0.7")
    change(duo[1], {"models": {"tiny": {"temperature": 1.5}}})
    save(tab, "temperature: they set 1.5, and you 0.7")
    assert stored()["temperature"] == 1.5
    save(tab)
    assert stored()["temperature"] == 0.7

    field(tab, "temperature").fill("0.1")
    tab.button("Remove the profile terse").click()
    change(duo[1], {"models": {"tiny": {"temperature": 0}}})
    save(tab, "they set 0, and you 0.1")
    tab.button("Keep theirs").click()
    expect(field(tab, "temperature")).to_have_value("0")
    tab.button("Close").click()  # Its question is declined, since the removal is not saved yet.
    save(tab)
    assert stored()["temperature"] == 0 and "profiles" not in stored()


def test_aliases_are_edited_and_stay_text(tab, duo):
    page = tab.page
    tab.button("Aliases").click()
    for name in (MARKUP, "__proto__", "quick"):
        field(tab, "New alias").fill(name)
        field(tab, "Model of the new alias").fill("tiny")
        save(tab)
        expect(page.locator(".alias strong", has_text=name)).to_have_count(1)
    field(tab, "New alias").fill("QUICK")
    field(tab, "Model of the new alias").fill("long")
    save(tab, "there is an alias of that name already")
    for label in ("New alias", "Model of the new alias"):
        field(tab, label).fill("")
    field(tab, "Model of quick").fill("long")
    tab.button("Remove the alias __proto__").click()
    save(tab)
    assert duo[1].ask("/v1/settings")["aliases"] == {MARKUP: "tiny", "quick": "long"}
    tab.button("Close").click()
    expect(page.locator("[data-model=tiny]")).to_contain_text(f"Also called {MARKUP}")
    expect(page.locator(":is(main, dialog) img")).to_have_count(0)


def test_a_plain_key_is_told_what_it_may_not_do_and_takes_its_chat_with_it(tab, duo, tmp_path):
    page, refusal = tab.page, "The key 'guest' may only generate and list."
    key = command("key", "add", "guest", "--url", duo[0].url, home=tmp_path).stdout.strip()
    expect(tab.button("Settings of tiny")).to_be_visible()
    # As if entered in another tab: this one has yet to hide what the key may not do.
    page.evaluate("key => localStorage.setItem('ringlet.v1.key', key)", key)
    tab.button("Settings of tiny").click()
    expect(page.locator("#editor-error")).to_contain_text(refusal)
    expect(tab.button("Save")).to_be_hidden()
    tab.button("Close").click()
    tab.button("Load tiny").click()
    expect(page.locator("[data-model=tiny] .answer")).to_contain_text(refusal)
    page.get_by_label("Words to search for").fill("far")
    tab.button("Search").click()
    expect(page.locator("#search-error")).to_contain_text(refusal)

    page.goto(duo[0].url)
    expect(page.locator("#caller")).to_contain_text("guest")
    expect(page.locator("#search")).to_be_hidden()
    page.get_by_label("Model to chat with").select_option("tiny")
    tab.add_chat_fields(max_tokens=2, **NEVER_END)
    tab.send_message("Private")
    expect(page.locator(".stats")).to_contain_text("2 tokens")
    tab.button("Forget key").click()
    expect(page.locator(".welcome")).to_contain_text("Ask anything")
    assert "Private" not in page.evaluate("JSON.stringify(localStorage)")


def test_a_chat_is_shown_to_no_other_key_than_its_own(tab, duo):
    def enter_new_key(name):
        key = duo[0].ask("/v1/keys", {"name": name})["key"]
        page.get_by_label("API key").fill(key)
        tab.button("Connect").click()
        expect(page.locator("#caller")).to_contain_text(name)

    def revoke(name):
        duo[0].ask("/v1/keys/revoke", {"name": name})
        page.goto(duo[0].url)

    page, stored = tab.page, "JSON.stringify([localStorage, sessionStorage])"
    key = duo[0].ask("/v1/keys", {"name": "first"})["key"]
    page.evaluate("key => localStorage.setItem('ringlet.v1.key', key)", key)
    page.goto(duo[0].url)
    expect(page.locator("#caller")).to_contain_text("first")
    tab.reply_with({"content": "Noted"})
    tab.send_message("Private")
    expect(page.locator(".markdown")).to_have_text("Noted")
    page.get_by_label("Message").fill("Private too")
    revoke("first")
    enter_new_key("first")
    expect(page.locator(".user")).to_have_text("Private")
    revoke("first")
    enter_new_key("second")
    expect(page.locator("article")).to_have_count(0)
    assert "Private" not in page.evaluate(stored)

    # Another tab is in mid reply when the key is forgotten.
    other = Tab(page.context)
    other.page.goto(duo[0].url)
    other.page.get_by_label("Model to chat with").select_option("long")
    other.add_chat_fields(max_tokens=10_000, **NEVER_END)
    other.send_message("Private")
    expect(other.page.locator(".stats")).to_contain_text("tokens/s")
    other.page.get_by_label("Message").fill("Private too")
    tab.button("Forget key").click()
    for each in (other.page, page):
        expect(each.locator("#caller")).to_be_hidden()
        expect(each.locator("article")).to_have_count(0)
        assert "Private" not in each.evaluate(stored)
    assert not other.errors


def test_a_chat_survives_a_reload_even_in_mid_reply(tab, duo):
    page = tab.page
    page.get_by_label("Model to chat with").select_option("long")
    page.locator("#system-panel summary").click()
    page.locator("#system").fill(MARKUP)
    tab.add_chat_fields(max_tokens=5, **NEVER_END)
    tab.send_message("One")
    expect(page.locator(".stats")).to_contain_text("5 tokens")
    first = page.locator(".markdown").inner_html()
    page.get_by_label("Message").fill("Half writ")

    page.goto(duo[0].url)
    expect(page.locator(".stats")).to_contain_text("5 tokens")
    assert page.locator(".markdown").inner_html() == first
    expect(page.get_by_label("Message")).to_have_value("Half writ")
    expect(page.get_by_label("Model to chat with")).to_have_value("long")
    expect(page.locator("#system-preview")).to_have_text(MARKUP)

    tab.add_chat_fields(max_tokens=10_000, **NEVER_END)
    tab.send_message("Two")
    expect(page.locator(".stats").last).to_contain_text("tokens/s")
    sent = tab.posted("/chat/completions")[-1]["messages"]
    assert [each["role"] for each in sent] == ["system", "user", "assistant", "user"]
    assert sent[0]["content"] == MARKUP
    page.goto(duo[0].url)
    expect(page.locator(".user")).to_have_text(["One", "Two"])
    expect(page.locator(".stats").last).to_contain_text("interrupted")

    tab.button("New chat").click()
    page.goto(duo[0].url)
    expect(page.locator("#system-preview")).to_have_text(MARKUP)
    expect(page.locator("article")).to_have_count(0)


def test_an_image_too_large_for_local_storage_survives_too(tab, duo, tmp_path):
    def open_page():
        tab.open_scripted(duo[0], cluster_of(1), [{"id": "m", "kind": "vision"}])

    page, picture = tab.page, tmp_path / "large.png"
    Image.new("RGB", (1600, 1600), "red").save(picture, compress_level=0)
    open_page()
    with page.expect_file_chooser() as chooser:
        tab.button("Attach images").click()
    chooser.value.set_files([picture])
    expect(tab.button("Remove large.png")).to_be_visible()
    tab.reply_with({"content": "Red"})
    tab.send_message("Colour?")
    expect(page.locator(".markdown")).to_have_text("Red")
    page.goto(duo[0].url)
    tab.push(cluster_of(1))
    expect(page.locator(".user img")).to_have_count(1)
    assert page.locator(".user img").evaluate("each => each.src.length") > picture.stat().st_size


def test_a_model_is_found_downloaded_and_updated(tab, hub, tiny, model_dir, tmp_path):
    def search(words):
        page.get_by_label("Words to search for").fill(words)
        page.keyboard.press("Enter")

    page = tab.page
    hub.repos |= {"org/far-long": model_dir / "long", "org/far-gated": tiny}
    hub.gated.add("org/far-gated")
    search(MARKUP)
    expect(page.locator("#search-summary")).to_contain_text(f"matches “{MARKUP}”")
    search("far")
    fit = re.compile(r"fits.*text · 760 kB · [\d,]+ of its 100,000 tokens · on n\d \+ n\d")
    expect(page.locator(".result")).to_contain_text([fit, "it is gated"])
    tab.button("Download org/far-long from Hugging Face").click()
    expect(page.locator(".result").first).to_contain_text("This node now has all of org/far-long.")

    hub.repos["org/far-long"] = shutil.copytree(model_dir / "long", tmp_path / "new")
    search("far")
    expect(page.locator(".result").first).to_contain_text("has an update")
    tab.button("Update org/far-long").click()
    expect(page.locator("[data-model='org/far-long']")).to_contain_text("0 B of weights")
