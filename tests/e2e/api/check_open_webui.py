"""Open WebUI chats with a split model, through its OpenAI and its Ollama connections.

    uv run python -m tests.e2e.api.check_open_webui [PATH_OF_OPEN_WEBUI]

Without a path, `open-webui` comes from PATH. It starts without torch. It runs offline with the
nodes in a network namespace, so this needs Linux and root. This script does as its page does:
it posts each message, and hears the reply on a Socket.IO connection. The replies are scripted.
"""

import asyncio
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import traceback
import uuid
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import aiohttp

from node.base.process import wait_for
from scripts.dev import namespaces
from tests.support.nodes import Nodes
from tests.support.scripted_models import call, say
from tests.support.scripted_pair import start_scripted_pair

PORT, INSIDE = 8080, "--in-namespace"
# Each connection puts its name before a model's id, so that one node can be all three.
CONNECTIONS = ("openai", "responses", "ollama")


@contextmanager
def open_webui(program, folder, node_url):
    """Run Open WebUI with its data in `folder`, and print the errors in its log at the end."""
    openai = {"0": {"prefix_id": "openai"}, "1": {"prefix_id": "responses"}}
    openai["1"]["api_type"] = "responses"
    environment = {
        "PATH": os.defpath,
        "HOME": str(folder),
        "DATA_DIR": str(folder),
        "PYTHONUNBUFFERED": "1",
        "OFFLINE_MODE": "true",
        "ENABLE_VERSION_UPDATE_CHECK": "false",
        "ANONYMIZED_TELEMETRY": "false",
        "DO_NOT_TRACK": "true",
        "SCARF_NO_ANALYTICS": "true",
        "OPENAI_API_BASE_URLS": f"{node_url}/v1;{node_url}/v1",
        "OPENAI_API_KEYS": "none;none",
        "OPENAI_API_CONFIGS": json.dumps(openai),
        "OLLAMA_BASE_URL": node_url,
        "OLLAMA_API_CONFIGS": json.dumps({"0": {"prefix_id": "ollama"}}),
        "RAG_EMBEDDING_ENGINE": "ollama",  # Its own would need torch.
        "RAG_EMBEDDING_MODEL": "embedding",
    }
    folder.mkdir()
    log = folder / "log"
    with log.open("wb") as output:
        command = [program, "serve", "--host", "127.0.0.1", "--port", str(PORT)]
        process = subprocess.Popen(
            command, cwd=folder, env=environment, stdout=output, stderr=output
        )

    def has_started():
        assert process.poll() is None, log.read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", PORT)) == 0

    try:
        wait_for(has_started, "Open WebUI", 180)
        yield
    finally:
        process.kill()
        process.wait()
        print(*(line for line in log.read_text().splitlines() if "ERROR" in line), sep="\n")


class Page:
    """What Open WebUI's page does for a user who has signed in."""

    def __init__(self, http):
        self._http, self._events = http, defaultdict(asyncio.Queue)  # By message id.

    async def ask(self, path, body=None):
        async with self._http.request("POST" if body else "GET", path, json=body) as response:
            assert response.ok, await response.text()
            return await response.json()

    async def sign_up(self):
        account = {"name": "Tester", "email": "tester@example.com", "password": uuid.uuid4().hex}
        token = (await self.ask("/api/v1/auths/signup", account))["token"]
        self._http.headers["Authorization"] = f"Bearer {token}"
        # Socket.IO's packets begin with a type: 0 opens, 40 connects, 2 pings and 42 is an event.
        channel = await self._http.ws_connect("/ws/socket.io/?EIO=4&transport=websocket")
        await channel.receive_str()
        await channel.send_str("40" + json.dumps({"token": token}))
        self._session = json.loads((await channel.receive_str())[2:])["sid"]
        self._listener = asyncio.create_task(self._listen(channel))

    async def _listen(self, channel):
        async for packet in channel:
            if packet.data == "2":
                await channel.send_str("3")
            elif packet.data.startswith('42["events"'):
                event = json.loads(packet.data[2:])[1]
                self._events[event.get("message_id")].put_nowait(event["data"])

    async def send(self, model, text, *, after=None, titled=False):
        """Send a message, in a new chat or `after` an earlier Reply, and wait for its Reply."""
        reply_id, parent = str(uuid.uuid4()), after and after.message["id"]
        message = {"id": str(uuid.uuid4()), "parentId": parent, "role": "user", "content": text}
        body = {
            "model": model,
            "stream": True,
            "messages": [{"role": "user", "content": text}],
            "params": {"function_calling": "native"},
            "session_id": self._session,
            "chat_id": after and after.chat["id"],
            "id": reply_id,
            "parent_id": parent,
            "user_message": message,
            "background_tasks": {"title_generation": True} if titled else {},
        }
        chat_id, events = (await self.ask("/api/chat/completions", body))["chat_id"], []
        is_active, awaits_title = True, titled
        while is_active or awaits_title:
            events.append(event := await self._events[reply_id].get())
            assert event["type"] != "chat:message:error", event
            is_active &= event["type"] != "chat:active" or event["data"]["active"]
            awaits_title &= event["type"] != "chat:title"
        chat = await self.ask(f"/api/v1/chats/{chat_id}")
        return Reply(chat, chat["chat"]["history"]["messages"][reply_id], events)


@dataclass
class Reply:
    """A reply as Open WebUI saved it, with its chat and the events that the page heard."""

    chat: dict
    message: dict
    events: list

    def items(self, kind):
        return [item for item in self.message["output"] if item["type"] == kind]

    def text(self, kind="message"):
        parts = (part for item in self.items(kind) for part in item["content"])
        return "".join(part["text"] for part in parts).strip()


async def lists_models(page, connection):
    listed = {model["id"] for model in (await page.ask("/api/models"))["data"]}
    assert {f"{connection}.chat", f"{connection}.embedding"} <= listed, listed


async def streams_two_turns(page, connection):
    model, text = f"{connection}.chat", "Héllo 🎲, in a reply of many tokens."
    first = await page.send(model, say(f"<think>Let me see.</think>{text}"))
    assert (first.text("reasoning"), first.text()) == ("Let me see.", text), first.message
    updates = [event for event in first.events if event["type"].endswith(":completion")]
    assert len(updates) > 10, updates
    second = await page.send(model, say("Again."), after=first)
    assert second.text() == "Again.", second.message


async def makes_a_title(page, connection):
    # The request for a title quotes the chat, so the same script answers it.
    script = say('<think>Short.</think>{"title": "Two dice"}')
    reply = await page.send(f"{connection}.chat", script, titled=True)
    assert reply.chat["title"] == "Two dice", reply.chat["title"]


async def calls_two_tools(page, connection):
    calls = "\n".join(call("calculate_timestamp", days_ago=days) for days in (1, 2))
    reply = await page.send(f"{connection}.chat", say(f"<think>Dates.</think>{calls}", "Done."))
    arguments = [json.loads(item["arguments"]) for item in reply.items("function_call")]
    assert arguments == [{"days_ago": 1}, {"days_ago": 2}], reply.message
    results = [json.loads(i["output"][0]["text"]) for i in reply.items("function_call_output")]
    seconds = [result["current_timestamp"] - result["calculated_timestamp"] for result in results]
    assert (seconds, reply.text()) == ([86400, 172800], "Done."), reply.message


async def passes(check, page, connection):
    try:
        await asyncio.wait_for(check(page, connection), 120)
    except (AssertionError, LookupError, ValueError, TimeoutError):
        print(f"FAILED  {connection}: {check.__name__}", traceback.format_exc())
        return False
    print(f"passed  {connection}: {check.__name__}")
    return True


async def run_checks():
    checks = (lists_models, streams_two_turns, makes_a_title, calls_two_tools)
    async with aiohttp.ClientSession(f"http://127.0.0.1:{PORT}") as http:
        await (page := Page(http)).sign_up()
        print("Open WebUI", (await page.ask("/api/version"))["version"])
        running = (passes(check, page, each) for each in CONNECTIONS for check in checks)
        return all(await asyncio.gather(*running))


def main(arguments):
    if INSIDE not in arguments:
        if not (program := shutil.which(arguments[0] if arguments else "open-webui")):
            return "open-webui was not found. Install it, and give its path."
        with namespaces.lan(1) as (host,):
            again = [sys.executable, "-m", __spec__.name, Path(program).absolute(), INSIDE]
            return subprocess.run([*host.prefix, *again]).returncode
    with tempfile.TemporaryDirectory() as scratch, Nodes(Path(scratch)) as nodes:
        node, _ = start_scripted_pair(nodes)
        with open_webui(arguments[0], Path(scratch, "webui"), node.url):
            return 0 if asyncio.run(run_checks()) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
