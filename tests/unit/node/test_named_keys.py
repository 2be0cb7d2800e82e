"""Named API keys: their records, their file, and whose key a request has."""

import asyncio
import errno
import itertools
import json
import os
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from inference.core.failures import Failure
from inference.core.request import EngineRequest, MediaFile
from inference.processing.multimodal import Mark, MultiModalProcessor, Placeholder
from node.api.access import Access
from node.api.common import pacing
from node.api.common.caller import API_KEYS, CALLER, Caller
from node.api.errors import errors_as_json
from node.api.openai.response_store import Lookup, ResponseStore
from node.base.config import UsageError
from node.base.named_keys import (
    FILE_NAME,
    described,
    hash_of,
    merged,
    new_named_key,
    read_records,
    revocations,
    store_records,
)
from node.cluster.api_keys import ApiKeys
from node.cluster.load import PromptDigest

SECRET, ALICE = new_named_key((), "alice", admin=False)
(REVOKED,) = revocations((ALICE,), "Alice")


def test_no_order_of_merging_undoes_a_revocation():
    _, again = new_named_key((REVOKED,), "alice", admin=True)
    for copies in itertools.permutations([(ALICE,), (REVOKED,), (again,), (ALICE, again)]):
        assert set(merged(*copies)) == {REVOKED, again}
    assert again.id != ALICE.id


def test_revoking_a_name_revokes_the_keys_of_both_sides_of_a_partition():
    both = merged((ALICE,), (new_named_key((), "alice", admin=False)[1],))
    assert len(both) == 2 and not described(merged(both, revocations(both, "alice")))


@pytest.mark.parametrize("name", ["", "ALICE", "Default", "a b", "a\n", "-a", "<b>", "é", "a" * 65])
def test_a_bad_or_taken_name_is_refused(name):
    with pytest.raises(UsageError):
        new_named_key((ALICE,), name, admin=False)


def test_the_file_holds_only_hashes_and_keeps_a_revocation(tmp_path):
    store_records(tmp_path, (REVOKED,))
    assert store_records(tmp_path, (ALICE,)) == (REVOKED,)
    path = tmp_path / FILE_NAME
    record = {"created": ALICE.created, "id": ALICE.id, "name": "alice", "admin": False}
    record |= {"sha256": hash_of(SECRET), "revoked": True}
    assert json.loads(path.read_text()) == {"version": 1, "keys": [record]}
    assert {each.stat().st_mode & 0o777 for each in tmp_path.iterdir()} == {0o600}


def test_a_revocation_is_synced_with_its_folder_and_a_full_disk_leaves_no_litter(
    tmp_path, monkeypatch
):
    def fill_disk(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    synced = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor).st_ino))
    store_records(tmp_path, (ALICE,))
    assert synced == [path.stat().st_ino for path in (tmp_path / FILE_NAME, tmp_path)]
    before = set(tmp_path.iterdir())
    monkeypatch.setattr(os, "fsync", fill_disk)
    with pytest.raises(OSError, match="No space"):
        store_records(tmp_path, (REVOKED,))
    assert set(tmp_path.iterdir()) == before and read_records(tmp_path) == (ALICE,)


@pytest.mark.parametrize(
    "text",
    [
        "{",
        '{"version": 2, "keys": []}',
        json.dumps({"version": 1, "keys": [vars(ALICE) | {"admin": "no"}]}),
    ],
)
def test_a_file_that_cannot_be_read_is_left_alone(tmp_path, text):
    (tmp_path / FILE_NAME).write_text(text)
    with pytest.raises(UsageError, match=r"damaged|newer"):
        store_records(tmp_path, (ALICE,))
    assert (tmp_path / FILE_NAME).read_text() == text


def lone_keys(home):
    """The keys of an --open node, which has no need of a view or of RPC."""
    return ApiKeys(SimpleNamespace(home=home, name="n", open=True), None, None)


def test_without_its_file_a_node_revokes_but_adds_nothing(tmp_path):
    async def scenario():
        keys = lone_keys(tmp_path)
        secret, _ = await keys.add("bob", admin=False)
        (tmp_path / FILE_NAME).write_text("{")
        with pytest.raises(Failure, match="No key was made"):
            await keys.add("carol", admin=False)
        with pytest.raises(Failure, match="is revoked"):
            await keys.revoke("bob")
        assert not await keys.find(secret)
        (tmp_path / FILE_NAME).unlink()
        await keys.add("carol", admin=False)
        assert {k.name: k.revoked for k in read_records(tmp_path)} == {"bob": True, "carol": False}

    asyncio.run(scenario())


GONE, GONE_RECORD = new_named_key((), "gone", admin=True)
PLAIN = Caller("alice", ALICE.id, is_admin=False)


@pytest.mark.parametrize(
    ("offered", "is_local", "has_api_key", "expected"),
    [
        ([], True, False, Caller()),
        (["placeholder"], True, False, Caller()),
        (["placeholder"], True, True, None),
        ([], False, False, None),
        (["own"], False, True, Caller()),
        ([SECRET], False, True, PLAIN),
        ([SECRET], True, False, PLAIN),
        (["placeholder", SECRET], True, False, PLAIN),
        ([GONE], True, False, None),
        ([ALICE.sha256], False, False, None),
    ],
)
def test_whose_key_it_is(tmp_path, offered, is_local, has_api_key, expected):
    store_records(tmp_path, (ALICE, *revocations((GONE_RECORD,), "gone")))
    access = Access(lambda: "own", has_api_key, names=set, addresses=set)
    identifying = access.identify(offered, lone_keys(tmp_path), is_local=is_local)
    if expected:
        assert asyncio.run(identifying) == expected
    else:
        with pytest.raises(Failure, match="key"):
            asyncio.run(identifying)


def test_a_stored_response_is_its_keys_own_and_outlasts_anothers_burst():
    store = ResponseStore(max_responses=4)
    store.put({"id": "mine", "output": [{"id": "item"}]}, [], "a")
    for index in range(10):
        store.put({"id": str(index), "output": []}, [], "b")
    for action, name in [
        ("items", "item"),
        *((a, "mine") for a in ("get", "conversation", "delete")),
    ]:
        for other in ("", "b"):
            with pytest.raises(Failure, match="no node holds"):
                store.find(Lookup(action, (name,), other))
        assert store.find(Lookup(action, (name,), "a"))


def test_routing_and_the_caches_of_media_tell_tenants_apart():
    def decode(file):
        decoded.append(file)
        return Placeholder("x", (1,))

    decoded, digests, files = [], set(), [MediaFile("image", b"")]
    processor = MultiModalProcessor(None, False, {"image": Mark("image", "i")}, decode, 256, 0)
    for tenant in ("", "a", "b") * 2:
        assert not processor.unreadable(files, tenant)
        digests.add(processor.encode("i", files, lambda _: (1,), tenant)[1][0].digest)
    assert len(decoded) == len(digests) == 3 and hash_of("") in digests
    requests = (EngineRequest((1,) * 32, 1, tenant=tenant) for tenant in ("", "a", "b"))
    assert len({PromptDigest.of(each).hashes[0] for each in requests}) == 3


def test_a_keys_requests_take_turns_up_to_its_limit_and_another_key_passes(monkeypatch):
    monkeypatch.setattr(pacing, "MAX_REQUESTS_PER_KEY", 3)
    monkeypatch.setattr(pacing, "MAX_TURN_SECONDS", 60)
    entered, finish = [], asyncio.Event()

    @web.middleware
    async def identify(request, handler):
        request[CALLER] = Caller(request.query["key"], request.query["key"])
        return await handler(request)

    async def handle(request):
        entered.append(request[CALLER].name)
        if entered[-1] == "burst":
            await finish.wait()
        return web.Response()

    async def scenario():
        app = web.Application(middlewares=[errors_as_json, identify, pacing.pace])
        app[API_KEYS], app[pacing.PACER] = SimpleNamespace(are_in_use=True), pacing.Pacer()
        app.router.add_post("/", handle)
        async with asyncio.timeout(60), TestClient(TestServer(app)) as client:
            burst = [asyncio.ensure_future(client.post("/?key=burst", data="x")) for _ in range(4)]
            refused = await next(asyncio.as_completed(burst))
            assert (refused.status, refused.headers["Connection"]) == (429, "close")
            assert (await client.post("/?key=chat", data="x")).status == 200
            assert entered == ["burst", "chat"]
            finish.set()
            assert sorted(r.status for r in await asyncio.gather(*burst)) == [200, 200, 200, 429]

    asyncio.run(scenario())
