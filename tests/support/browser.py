"""The viewer in headless Chromium, or with `pytest --webkit` in WebKitGTK."""

import json
import shutil
from contextlib import contextmanager

import pytest
from playwright import sync_api

from tests.support.webkit import Expectation, Locator, webkit

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
]
TIMEOUT_MS = 60_000

# Stands in for the push stream: the page gets whatever is passed to `push`.
SCRIPTED_STREAM = """
const real = fetch;
let writer, latest = "";
window.push = (state) => void writer.write((latest = `data: ${JSON.stringify(state)}\\n\\n`));
window.fetch = async (path, options) => {
  if (!path.endsWith("cluster/events")) return real(path, options);
  const pipe = new TextEncoderStream();
  writer = pipe.writable.getWriter();
  writer.write(latest);
  return new Response(pipe.readable);
};
"""


def launch(config):
    """A context manager for the browser that pytest's options choose."""
    return webkit(TIMEOUT_MS) if config.getoption("webkit") else chromium()


def expect(locator):
    """Playwright's `expect`, for either browser."""
    return Expectation(locator) if isinstance(locator, Locator) else sync_api.expect(locator)


@contextmanager
def chromium():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not path:
        pytest.skip("There is no chromium on PATH.")
    sync_api.expect.set_options(timeout=TIMEOUT_MS)
    with sync_api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=FLAGS)


class Tab:
    """A browser page, with a record of its loads, its requests and its console errors."""

    def __init__(self, context):
        self.page = page = context.new_page()
        self.errors, self.loads, self.requests = [], [], []
        page.set_default_timeout(TIMEOUT_MS)
        page.on("console", lambda m: self.errors.append(m.text) if m.type == "error" else None)
        page.on("pageerror", lambda error: self.errors.append(str(error)))
        page.on("load", lambda _: self.loads.append(page.url))
        page.on("request", lambda request: self.requests.append(request))

    def open_scripted(self, node, cluster, models=(), **listing):
        """Open the page from `node`, but with a scripted cluster state and model listing."""
        self.page.add_init_script(SCRIPTED_STREAM)
        self.list_models(*models, **listing)
        self.page.goto(node.url)
        self.push(cluster)

    def list_models(self, *models, **listing):
        """Answer /v1/models with these entries. A model can chat unless its entry says not."""
        entries = [{"chat": True} | model for model in models]
        self.mock_route("/v1/models", json={"data": entries, **listing})

    def push(self, cluster):
        """Send the page a cluster state, after `open_scripted`."""
        self.page.evaluate("state => push(state)", cluster)

    def mock_route(self, path, **response):
        self.page.route(f"**{path}", lambda route: route.fulfill(**response))

    def reply_with(self, *deltas):
        """Answer the page's chat requests with a stream of these deltas."""
        chunks = ({"choices": [{"delta": delta}]} for delta in deltas)
        self.mock_route(
            "/chat/completions", body="".join(f"data: {json.dumps(c)}\n\n" for c in chunks)
        )

    def add_chat_fields(self, **fields):
        """Add fields to the page's chat requests, so that a random model says what is wanted."""
        self.page.route(
            "**/chat/completions",
            lambda route: route.continue_(post_data=route.request.post_data_json | fields),
        )

    def send_message(self, text):
        expect(self.button("Send")).to_be_enabled()
        self.page.get_by_label("Message").fill(text)
        self.page.keyboard.press("Enter")

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def confirm(self, name):
        """Click a button, and agree to its question. A plain click declines."""
        self.page.once("dialog", lambda dialog: dialog.accept())
        self.button(name).click()

    def posted(self, path):
        """The JSON bodies that the page has sent to `path`."""
        return [r.post_data_json for r in self.requests if r.url.endswith(path)]
