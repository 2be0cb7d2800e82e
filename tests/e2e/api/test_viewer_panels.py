"""The viewer, given states and replies that real nodes on one machine do not produce."""

import base64
import itertools

import pytest
from PIL import Image

from tests.support.browser import Tab, expect, launch

GB = 10**9
BOXES = "elements => elements.map(element => element.getBoundingClientRect().toJSON())"
CUT_SHORT = """elements => elements
  .filter(each => each.scrollWidth > each.clientWidth || each.scrollHeight > each.clientHeight)
  .map(each => each.textContent)"""


@pytest.fixture(scope="module")
def browser(pytestconfig, pair):
    # Models are made first: asyncio.run cannot run beside Playwright.
    with launch(pytestconfig) as started:
        yield started


@pytest.fixture
def tab(browser):
    with browser.new_context() as context:
        tab = Tab(context)
        yield tab
        assert tab.errors == []


def ring(model, members, **fields):
    stages = [{"node": f"n{n}", "layers": [5 * i, 5 * i + 5]} for i, n in enumerate(members)]
    return {"id": model, "model": model, "state": "ready", "stages": stages} | fields


def cluster_of(count, *placements, name="mac-{}", **fields):
    memory = {"budget": 48 * GB, "used": 30 * GB, "weights": 24 * GB, "caches": 6 * GB}
    node = {"device": {"kind": "metal", "name": "Apple M4 Max"}, "memory": memory} | fields
    return {
        "self": "n0",
        "nodes": [node | {"id": f"n{n}", "name": name.format(n)} for n in range(count)],
        "links": [
            {"from": f"n{a}", "to": f"n{b}", "rtt_ms": a + b}
            for a, b in itertools.permutations(range(count), 2)
        ],
        "placements": placements,
    }


def overlap(a, b):
    across = min(a["right"], b["right"]) - max(a["left"], b["left"])
    return across > 0 and min(a["bottom"], b["bottom"]) > max(a["top"], b["top"])


@pytest.mark.parametrize("width", [360, 1360])
def test_nothing_overlaps_or_overflows_from_1_to_16_nodes(tab, pair, width):
    page = tab.page
    page.set_viewport_size({"width": width, "height": 800})
    width = page.evaluate("innerWidth")  # WebKitGTK's window has a least width.
    tab.open_scripted(pair[0], cluster_of(1))
    for count in range(1, 17):
        tab.push(cluster_of(count, ring("m" * 96, range(count)), name="{}" + "W" * 60))
        expect(page.locator(".hop")).to_have_count(count)
        boxes = page.locator(".node, .rtt").evaluate_all(BOXES)
        assert len(boxes) >= 2 * count - 1
        assert not any(overlap(a, b) for a, b in itertools.combinations(boxes, 2)), count
        assert all(0 <= box["left"] < box["right"] <= width for box in boxes), count
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.locator(".name, .stage").evaluate_all(CUT_SHORT) == []


def test_another_cluster_is_mentioned_as_text(tab, pair):
    other = {"who": "'<b>x</b>'", "why": "has another cluster key", "fix": "Run `node invite`."}
    tab.open_scripted(pair[0], cluster_of(2) | {"left_out": [other]})
    listed = tab.page.get_by_label("Nodes left out")
    expect(listed).to_have_text("'<b>x</b>' has another cluster key. Run node invite.")
    tab.push(cluster_of(2) | {"left_out": []})
    expect(listed).to_be_hidden()


def test_the_keyboard_reaches_nodes_and_keeps_its_place(tab, pair):
    page = tab.page
    tab.open_scripted(pair[0], cluster_of(3))
    expect(page.locator(".node")).to_have_count(3)
    for key in ("Tab", "Tab", "ArrowLeft", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#caption")).to_contain_text("24 GB weights, 6 GB caches and 18 GB free")
    expect(page.locator(".distance")).to_have_text(["2.0 ms away", "3.0 ms away"])

    tab.push(cluster_of(4, ring("m", [2, 3, 1, 0]), condition="stuck"))
    expect(page.locator(".node .name")).to_have_text(["mac-2", "mac-3", "mac-1", "mac-0"])
    expect(page.locator(".node").first).to_be_focused()
    expect(page.locator(".node").first).to_contain_text("stuck")


def test_the_slow_machine_or_link_is_named(tab, pair):
    def working(*times):
        stages = [{"compute_ms": c, "network_ms": n, "wait_ms": w} for c, n, w in times]
        activity = {"tokens_per_second": 10, "running": 1, "waiting": 0, "stages": stages}
        return cluster_of(2, ring("m", [0, 1], activity=activity))

    tab.open_scripted(pair[0], working((20, 4, 1), (70, 4, 1)))
    expect(tab.page.locator(".verdict")).to_contain_text("compute on mac-1: 70%")
    tab.push(working((20, 3, 1), (15, 60, 1)))
    expect(tab.page.locator(".verdict")).to_contain_text("the link from mac-1 to mac-0: 60%")
    expect(tab.page.locator(".largest")).to_have_text("60 ms")
    tab.push(working((20, 5, 50), (20, 5, 0)))
    expect(tab.page.locator(".verdict")).to_contain_text("waiting for other work on mac-0: 50%")


def test_models_show_their_fit_and_progress(tab, pair):
    loading = {"state": "loading", "progress": {"fraction": 0.4, "seconds_left": 600}, "why": "So."}
    transfer = {"model": "new", "done": GB, "total": 4 * GB, "seconds_left": 30}
    models = [
        {"id": "a", "kind": "text", "size": 4 * GB, "context": 8192, "nodes": ["x", "y"]},
        {"id": "b", "fits": False},
        {"id": "base", "chat": False},
        {"id": "cut", "fits": False, "error": "It is truncated."},
        {"id": "a:terse", "alias_of": "a"},
    ]
    tab.open_scripted(
        pair[0], cluster_of(1, ring("c", [0], **loading), transfers=[transfer]), models
    )
    expect(tab.page.locator(".model")).to_contain_text(
        [
            "text · 4 GB · 8,192 tokens · would fit on x + y",
            "does not fit",
            "Loading · 40% · 10 min left",
            "It is truncated.",
            "To mac-0: 1 GB of 4 GB · 25% · 30 s left",
        ]
    )
    expect(tab.page.locator(".why")).to_have_text("So.")
    expect(tab.page.locator(".model", has_text="a:terse")).to_contain_text("Also called")
    expect(tab.page.locator("option")).to_have_text(["a", "a:terse"])
    tab.push(cluster_of(3, ring("a", [1, 2], id="later", replica=4), ring("a", [0], replica=0)))
    expect(tab.page.locator(".model").first).to_contain_text(
        "2 replicas: on mac-0, on mac-1 → mac-2"
    )
    expect(tab.page.locator(".rings li")).to_contain_text(["replica 2 of 2", "replica 1 of 2"])

    def colours(*models):
        tab.push(cluster_of(1, *(ring(model, [0]) for model in models)))
        expect(tab.page.locator(".stage .of")).to_have_text(list(models))
        found = tab.page.locator(".stage").evaluate_all("all => all.map(e => e.style.cssText)")
        return dict(zip(models, found, strict=True))

    before = colours("a/m", "g/m", "b")  # The first two would get the same colour.
    assert colours("b", "g/m", "a/m") == before and len(set(before.values())) == 3
    assert colours("b")["b"] == before["b"]


def test_a_suggestion_downloads_and_removal_asks_first(tab, pair):
    tab.mock_route("/pull", json={"model": "a/b", "fetched": GB})
    tab.mock_route("/remove", json={"model": "a/b", "freed": GB, "kept": []})
    tab.open_scripted(pair[0], cluster_of(1), suggestions=[{"id": "a/b", "size": GB, "note": ""}])
    expect(tab.button("Download a/b")).to_be_visible()
    copy = {"node": "n0", "name": "mac-0", "state": "whole", "disk": GB, "removable": GB}
    tab.list_models({"id": "a/b", "copies": [copy]})
    tab.button("Download a/b").click()
    tab.button("Remove a/b").click()
    lefts = [box["left"] for box in tab.page.locator(".actions button").evaluate_all(BOXES)]
    assert len(lefts) == 4 and lefts == sorted(lefts)  # Tab follows the document's order.
    tab.confirm("Remove a/b")
    expect(tab.page.locator(".answer")).to_have_text("Removed 1 GB of a/b.")
    assert tab.posted("/pull") == tab.posted("/remove") == [{"model": "a/b"}]


MARKDOWN = {
    "# a": "<h3>a</h3>",
    "*a* ~~b~~ `<i>&amp;`": "<p><em>a</em> <del>b</del> <code>&lt;i&gt;&amp;amp;</code></p>",
    "a &lt; b & c \\* snake_case_name": "<p>a &lt; b &amp; c * snake_case_name</p>",
    "3. a\n   - b": '<ol start="3"><li>a<ul><li>b</li></ul></li></ol>',
    "```html\n<b>": '<pre tabindex="0"><code>&lt;b&gt;</code></pre>',
    "|a|\n|-|\n|b|": "<table><thead><tr><th>a</th></tr></thead>"
    "<tbody><tr><td>b</td></tr></tbody></table>",
    "<script>alert(1)</script>": '<p class="verbatim">&lt;script&gt;alert(1)&lt;/script&gt;</p>',
    "1. " * 5000: f'<p class="verbatim">{"1. " * 5000}</p>',
    "[a](javascript:alert(1))": "<p>[a](javascript:alert(1))</p>",
    "![a](http://localhost/b)": '<p><a href="http://localhost/b" title="http://localhost/b" '
    'target="_blank" rel="noopener noreferrer">a</a></p>',
}


def test_markdown_is_rendered_and_html_is_not(tab, pair):
    tab.open_scripted(pair[0], cluster_of(1), [{"id": "m"}])
    for count, (source, html) in enumerate(MARKDOWN.items(), 1):
        tab.reply_with(*({"content": letter} for letter in source))
        tab.send_message("Hello")
        expect(tab.page.locator(".assistant[aria-busy=false]")).to_have_count(count)
        assert tab.page.locator(".markdown").last.inner_html() == html


def test_reasoning_is_shown_apart_and_not_sent_back(tab, pair):
    tab.open_scripted(pair[0], cluster_of(1), [{"id": "m"}])
    tab.reply_with({"reasoning_content": "Hmm <b>"}, {"content": "Four"})
    tab.send_message("2 + 2")
    expect(tab.page.locator(".markdown")).to_have_text("Four")
    tab.page.get_by_text("Reasoning").click()
    expect(tab.page.get_by_text("Hmm <b>")).to_be_visible()
    with tab.page.expect_request("**/chat/completions") as sent:
        tab.send_message("Sure?")
    assert sent.value.post_data_json["messages"][1] == {"role": "assistant", "content": "Four"}


def test_images_go_inline_to_vision_models(tab, pair, tmp_path):
    page, picture, broken = tab.page, tmp_path / "red.png", tmp_path / "broken.png"
    Image.new("RGB", (8, 8), "red").save(picture)
    broken.write_text("not a picture")
    models = [{"id": kind, "kind": kind} for kind in ("text", "vision")]
    tab.open_scripted(pair[0], cluster_of(1), models)
    expect(page.locator("option")).to_have_text(["text", "vision"])
    expect(tab.button("Attach images")).to_be_hidden()

    page.get_by_label("Model to chat with").select_option("vision")
    with page.expect_file_chooser() as chooser:
        tab.button("Attach images").click()
    chooser.value.set_files([broken, picture])
    expect(tab.button("Remove red.png")).to_be_visible()
    expect(page.locator("#chat-error")).to_contain_text("broken.png was not attached")

    tab.reply_with({"content": "Red"})
    tab.send_message("Colour?")
    expect(page.locator(".markdown")).to_have_text("Red")
    url = f"data:image/png;base64,{base64.b64encode(picture.read_bytes()).decode()}"
    assert tab.posted("/chat/completions")[0]["messages"][0]["content"] == [
        {"type": "image_url", "image_url": {"url": url}},
        {"type": "text", "text": "Colour?"},
    ]
