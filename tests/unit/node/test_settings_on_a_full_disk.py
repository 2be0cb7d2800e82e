"""A change to the settings is acknowledged only if it is stored."""

import asyncio
import errno
import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from inference.core.failures import Failure, FailureKind
from node.base.config import Config
from node.settings import sync
from node.settings.ledger import edited, encoded


def start(home):
    """The settings of a node with no peers, and the handler that it serves to peers."""
    membership, served = SimpleNamespace(members={}), {}
    view = SimpleNamespace(nodes={}, membership=membership, update=lambda **fields: None)
    rpc = SimpleNamespace(serve=lambda method, handler: served.update(exchange=handler))
    return sync.Settings(Config("n", home), view, rpc), served["exchange"]


def fail_writes(monkeypatch, name, number=errno.ENOSPC):
    """Make each write to a file with `name` in its name create the file, and then fail."""
    real_open = Path.open

    def open_(path, mode="r", *args, **options):
        file = real_open(path, mode, *args, **options)
        if "w" in mode and name in path.name:
            file.close()
            raise OSError(number, os.strerror(number))
        return file

    monkeypatch.setattr(Path, "open", open_)


@pytest.mark.parametrize(
    ("name", "number", "kind"),
    [
        ("settings.toml", errno.ENOSPC, FailureKind.INSUFFICIENT_DISK),
        ("settings.ledger.json", errno.EDQUOT, FailureKind.INSUFFICIENT_DISK),
        ("settings.lock", errno.EROFS, FailureKind.DISK_ERROR),
    ],
)
def test_a_change_that_cannot_be_stored_is_refused_whole(tmp_path, monkeypatch, name, number, kind):
    async def scenario():
        settings, _ = start(tmp_path)
        await settings.patch({"aliases": {"a": "kept"}})
        before = {path: path.read_bytes() for path in tmp_path.iterdir()}
        fail_writes(monkeypatch, name, number)
        for change in settings.patch({"aliases": {"a": "lost"}}), settings.set("m", pin=True):
            with pytest.raises(Failure, match="'n'") as refusal:
                await change
            assert refusal.value.kind is kind
        assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
        assert (settings.all.aliases, settings.pinned()) == ({"a": "kept"}, [])

        monkeypatch.undo()
        await settings.set("m", pin=True)
        assert start(tmp_path)[0].pinned() == ["m"]

    asyncio.run(scenario())


def test_a_peers_change_holds_and_is_stored_once_there_is_room(tmp_path, monkeypatch):
    async def until(condition):
        async with asyncio.timeout(30):
            while not condition():
                await asyncio.sleep(0.001)

    async def scenario():
        settings, exchange = start(tmp_path)
        with monkeypatch.context() as full_disk:
            fail_writes(full_disk, ".draft")
            await exchange(edited((), encoded({("aliases", "a"): "theirs"}), 1))
            assert settings.all.aliases == {"a": "theirs"}
            assert "No space left" in settings.problem
            running = asyncio.create_task(settings.run())
            await asyncio.sleep(0.05)  # So that the first poll, which always saves, fails too.
        await until(lambda: not settings.problem)
        running.cancel()
        assert start(tmp_path)[0].all.aliases == {"a": "theirs"}

    monkeypatch.setattr(sync, "POLL_SECONDS", 0.001)
    asyncio.run(scenario())
