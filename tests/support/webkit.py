"""WebKitGTK through WebDriver, with as much of Playwright's interface as the viewer's tests use.

Playwright drives only its own build of WebKit, which distributions do not package. Clicks and keys
are real input. Requests and `confirm` are intercepted in the page, by webkit.js.
"""

import json
import os
import re
import signal
import socket
import subprocess
import time
from collections import defaultdict
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from urllib.error import HTTPError
from urllib.request import Request

from node.base.process import DIRECT_OPENER, wait_for

PAGE_SCRIPT = Path(__file__).with_suffix(".js").read_text()
KEYS = {"Tab": "\ue004", "Enter": "\ue007", "\n": "\ue007", "ArrowLeft": "\ue012"}
DOUBLE_CLICK_SECONDS = 0.6  # WebKit takes closer clicks on one spot for a double click.


@contextmanager
def webkit(timeout_ms):
    """Start WebKitWebDriver, on a virtual screen if there is no real one."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    screen = [] if os.environ.get("DISPLAY") else ["xvfb-run", "-a", "-s", "-screen 0 1600x1200x24"]
    command = [*screen, "WebKitWebDriver", "--host=127.0.0.1", f"--port={port}"]
    browser = Browser(f"http://127.0.0.1:{port}", timeout_ms)
    with subprocess.Popen(command, start_new_session=True) as process:
        try:
            wait_for(browser.is_up, "WebKitWebDriver")
            yield browser
        finally:
            os.killpg(process.pid, signal.SIGTERM)


class Browser:
    """A WebDriver server. Each context is a session with one page."""

    def __init__(self, url, timeout_ms):
        self._url, self.timeout_ms = url, timeout_ms

    def call(self, path, body=None, method=None):
        data = None if body is None else json.dumps(body).encode()
        try:
            with DIRECT_OPENER.open(Request(self._url + path, data, method=method)) as response:
                return json.load(response)["value"]
        except HTTPError as error:
            raise AssertionError(f"WebDriver's {path}: {error.read().decode()}") from None

    def is_up(self):
        with suppress(OSError):
            return self.call("/status")["ready"]

    @contextmanager
    def new_context(self):
        wanted = {"alwaysMatch": {"proxy": {"proxyType": "direct"}}}
        session = "/session/" + self.call("/session", {"capabilities": wanted})["sessionId"]
        try:
            page = Page(self, session)
            page.set_viewport_size({"width": 1280, "height": 720})
            yield SimpleNamespace(new_page=lambda: page)
        finally:
            self.call(session, method="DELETE")


class Locator:
    """The elements that `steps` of webkit.js lead to. They are looked up anew at each use."""

    def __init__(self, page, steps=()):
        self.page, self.steps = page, steps

    def _then(self, *steps):
        return Locator(self.page, (*self.steps, *(step for step in steps if step[1] is not None)))

    def locator(self, selector, has_text=None):
        return self._then(("css", selector), ("having", has_text))

    def get_by_role(self, role, name=None, exact=True):
        return self._then(("css", f"{role}, [role={role}]"), ("named", name))

    def get_by_label(self, text):
        return self._then(("label", text))

    def get_by_text(self, text):
        return self._then(("text", text))

    @property
    def first(self):
        return self._then(("nth", 0))

    @property
    def last(self):
        return self._then(("nth", -1))

    def evaluate_all(self, function, argument=None):
        call = f"([steps, argument]) => ({function})(driver.find(steps), argument)"
        return self.page.evaluate(call, [self.steps, argument])

    def evaluate(self, function, argument=None):
        Expectation(self).to_have_count(1)
        return self.evaluate_all(f"([one], argument) => ({function})(one, argument)", argument)

    def inner_html(self):
        return self.evaluate("element => element.innerHTML")

    def fill(self, text):
        Expectation(self).to_be_visible()
        self.evaluate("(element, text) => { element.focus(); element.value = text }", text)

    def select_option(self, value):
        Expectation(self.locator(f"option[value={json.dumps(value)}]")).to_have_count(1)
        change = "select.dispatchEvent(new Event('change'))"
        self.evaluate(f"(select, value) => {{ select.value = value; {change} }}", value)

    def click(self, click_count=1):
        time.sleep(DOUBLE_CLICK_SECONDS)
        Expectation(self).to_be_enabled()
        element = self.evaluate("element => (element.scrollIntoView({block: 'nearest'}), element)")
        click = [{"type": "pointerDown", "button": 0}, {"type": "pointerUp", "button": 0}]
        move = {"type": "pointerMove", "origin": element, "x": 0, "y": 0}
        self.page.perform("pointer", [move, *click * click_count])

    def dblclick(self):
        self.click(2)


class Page(Locator):
    """A session's page. As in Playwright, its handlers run only during a call to the page."""

    def __init__(self, browser, session):
        super().__init__(self)
        self._browser, self._session, self.timeout_ms = browser, session, browser.timeout_ms
        self._handlers, self._routes, self._init_scripts = defaultdict(list), {}, []
        self.url = None
        self.keyboard = SimpleNamespace(press=lambda key: self._type([key]), type=self._type)

    def _call(self, path, body):
        return self._browser.call(self._session + path, body)

    def _execute(self, script, *arguments):
        return self._call("/execute/sync", {"script": script, "args": arguments})

    def evaluate(self, expression, argument=None):
        script = f"""const value = ({expression});
            const result = typeof value === "function" ? value(arguments[0]) : value;
            return [result ?? null, window.driver?.takeEvents() ?? []];"""
        result, events = self._execute(script, argument)
        for name, details in events:
            if name == "route":
                self._answer(details)
            else:
                self._emit(name, _request(details) if name == "request" else details)
        return result

    def _emit(self, name, value):
        for handler in self._handlers[name]:
            handler(value)

    def goto(self, url):
        self.url = url
        scripts = [PAGE_SCRIPT, f"driver.routes = {json.dumps([*self._routes])}"]
        if self._init_scripts:
            # WebDriver runs no script before a page's own, so write the page into another one.
            self._call("/url", {"url": f"{url}/health"})
            self._execute("history.replaceState(null, '', '/'); document.open()")
            write = "return fetch('/').then(r => r.text()).then(html => document.write(html))"
            scripts += [*self._init_scripts, write, "document.close()"]
        else:
            self._call("/url", {"url": url})
        for script in scripts:
            self._execute(script)
        wait_for(lambda: self.evaluate("document.readyState") == "complete", "the page")
        self._emit("load", self)

    def set_default_timeout(self, timeout_ms):
        self.timeout_ms = timeout_ms

    def set_viewport_size(self, size):
        """The width may come out larger: the browser's toolbar needs about 450 pixels."""
        toolbar = self._call("/window/rect", None)["height"] - self.evaluate("innerHeight")
        window = self._call("/window/rect", size | {"height": size["height"] + toolbar})
        wanted = [window["width"], size["height"]]
        wait_for(lambda: self.evaluate("[innerWidth, innerHeight]") == wanted, "the new size")

    def add_init_script(self, script):
        self._init_scripts.append(script)

    def on(self, name, handler):
        self._handlers[name].append(handler)

    def once(self, name, handler):
        assert name == "dialog"
        handler(SimpleNamespace(accept=lambda: self._execute("driver.acceptsDialog = true")))

    def route(self, pattern, handler):
        """`pattern` is `**` and the end of a URL."""
        self._routes[pattern.removeprefix("**")] = handler
        self._execute("if (window.driver) driver.routes = arguments[0]", [*self._routes])

    def _answer(self, details):
        def resume(**answer):
            self._execute("driver.resume(...arguments)", details["id"], answer)

        def fulfill(status=200, body=None, **given):
            resume(status=status, response=json.dumps(given["json"]) if given else body)

        route = SimpleNamespace(
            request=_request(details),
            fulfill=fulfill,
            continue_=lambda post_data: resume(body=json.dumps(post_data)),
        )
        next(each for end, each in self._routes.items() if details["url"].endswith(end))(route)

    @contextmanager
    def expect_request(self, pattern):
        seen, found, end = [], SimpleNamespace(), pattern.removeprefix("**")
        self.on("request", lambda request: request.url.endswith(end) and seen.append(request))
        yield found
        found.value = wait_for(lambda: self.evaluate("null") or seen, pattern)[0]

    @contextmanager
    def expect_file_chooser(self):
        def set_files(paths):
            (element,) = self.locator("[type=file]").evaluate("input => input").values()
            self._call(f"/element/{element}/value", {"text": "\n".join(map(str, paths))})

        yield SimpleNamespace(value=SimpleNamespace(set_files=set_files))

    def perform(self, device, actions):
        self._call("/actions", {"actions": [{"type": device, "id": device, "actions": actions}]})

    def _type(self, keys):
        for key in keys:
            if key.isascii():
                value = KEYS.get(key, key)
                self.perform("key", [{"type": t, "value": value} for t in ("keyDown", "keyUp")])
            else:  # The screen's keyboard layout has no such key.
                self._execute("document.execCommand('insertText', false, arguments[0])", key)


def _request(details):
    body = details.get("body")
    return SimpleNamespace(url=details["url"], post_data_json=body and json.loads(body))


class Expectation:
    """Assertions on a `Locator`, each of which is retried until the page's timeout."""

    def __init__(self, locator):
        self._locator = locator

    def _until(self, holds, timeout=None):
        deadline = time.monotonic() + (timeout or self._locator.page.timeout_ms) / 1000
        while not holds(found := self._locator.evaluate_all("all => all.map(driver.describe)")):
            assert time.monotonic() < deadline, (self._locator.steps, found)
            time.sleep(0.05)

    def _one(self, field, value=True):
        self._until(lambda found: [each[field] for each in found] == [value])

    def _texts(self, expected, *, exact):
        def matches(wanted, text):
            if isinstance(wanted, re.Pattern):
                return wanted.search(text)
            wanted = " ".join(wanted.split())
            return wanted == text if exact else wanted in text

        def holds(found):
            texts = (each["text"] for each in found)  # Shared, so that they match in order.
            in_order = all(any(matches(each, text) for text in texts) for each in listed)
            return in_order and (len(found) == len(listed) or (listed is expected and not exact))

        listed = expected if isinstance(expected, list) else [expected]
        self._until(holds)

    def to_have_text(self, expected):
        self._texts(expected, exact=True)

    def to_contain_text(self, expected):
        self._texts(expected, exact=False)

    def not_to_contain_text(self, text):
        self._until(lambda found: [text in each["text"] for each in found] == [False])

    def to_have_count(self, count, timeout=None):
        self._until(lambda found: len(found) == count, timeout)

    def to_have_value(self, value):
        self._one("value", value)

    def to_be_hidden(self):
        self._until(lambda found: not any(each["visible"] for each in found))

    def to_be_visible(self):
        self._one("visible")

    def to_be_enabled(self):
        self._one("enabled")

    def to_be_focused(self):
        self._one("focused")

    def to_be_in_viewport(self, ratio):
        assert ratio > 0.9, "Only the whole element is looked for."
        self._one("on_screen")
