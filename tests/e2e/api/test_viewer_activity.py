"""Requests, progress and events, in the viewer and the commands, on nodes with separate homes."""

import re

import pytest

from scripts.dev.checkpoints import NEVER_END
from tests.support.browser import Tab, expect, launch
from tests.support.commands import command, home_of, report
from tests.support.nodes import chunks, cluster, endless

SECRET = "Once"  # The prompt of `endless`.


@pytest.fixture
def tab(pytestconfig, model_dir):
    # Models are made first: asyncio.run cannot run beside Playwright.
    with launch(pytestconfig) as browser, browser.new_context() as context:
        yield Tab(context)


@pytest.mark.slow
def test_every_node_tells_what_runs_and_what_happened(tab, nodes, model_dir, tmp_path):
    studio = nodes.start("--memory", "1kB", name="studio")  # Too small for any stage.
    studio.wait_for_members(1)  # So that it is mini that joins.
    home = home_of(studio)
    key = command("key", home=home).stdout.strip()

    def start_mini():
        options = "--key", key, "--model-dir", model_dir
        return nodes.start(*options, name="mini", home=tmp_path / "mini")

    mini, page = start_mini(), tab.page
    page.goto(studio.url)
    events, stats = page.locator(".event .message"), page.locator(".stats").last
    expect(events).to_have_text([re.compile("mini joined")])

    # A runaway of mini's client is listed on studio, and cancelled there.
    with endless(mini) as response:
        (listed,) = report("requests", home=home)
        assert (listed["model"], listed["state"], listed["node"]) == ("long", "running", "mini")
        assert listed["completion_tokens"] and listed["seconds"]["loading"]
        assert SECRET not in str(listed)
        tab.button(f"Cancel request {listed['id']}").click()
        *_, last = chunks(response)
    assert last["error"]["code"] == "request_cancelled"
    expect(page.locator(".request .tag")).to_have_text(["cancelled"])
    assert "There is no request 'x'" in command("cancel", "x", home=home).stderr

    # A long prompt shows its progress, and is cancelled while it is being read.
    page.get_by_label("Model to chat with").select_option("long")
    tab.add_chat_fields(messages=[{"role": "user", "content": "w9 " * 30_000}])
    tab.send_message("Read")
    progress = re.compile(r"read [1-9][\d,]+ of [\d,]+ tokens · .* left")
    expect(stats).to_contain_text(progress)
    expect(page.locator(".request .activity").first).to_have_text(progress)
    reading = report("requests", home=home)[0]
    status = command("status", home=home).stdout
    assert f"Reading the prompt of {reading['id']}" in status and "COMPUTE" in status
    assert "Cancelled" in command("cancel", reading["id"], home=home_of(mini)).stdout
    expect(page.locator("#chat-error")).to_contain_text("was cancelled")

    # The model's only node goes in the middle of a reply.
    tab.add_chat_fields(max_tokens=90_000, **NEVER_END)
    tab.send_message("Go on")
    expect(stats).to_contain_text("tokens/s")
    mini.process.kill()
    expect(stats).to_have_text(re.compile(r"first token [^·]* · waits for mini$"))
    expect(page.locator(".departed")).to_contain_text("mini")
    expect(page.locator("#caption")).not_to_contain_text("node invite")
    status = command("status", home=home).stdout
    assert "mini left: it no longer answers studio. It held layers of long." in status
    assert "long waits for mini" in status and "long waits for mini" in studio.log

    # It returns knowing nothing, and its page tells the same story.
    mini = start_mini()
    expect(stats).to_contain_text("tokens/s")
    expect(page.locator(".departed")).to_have_count(0)
    page.goto(mini.url)
    kinds = ["loaded", "joined", "waiting", "left", "loaded", "joined"]
    expect(page.locator(".event .tag")).to_have_text(kinds)
    expect(events).to_have_text([event["message"] for event in cluster(studio)["events"]][::-1])
    assert tab.errors == []
