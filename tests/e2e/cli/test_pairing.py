"""invite, join and key --rotate."""

import asyncio
import math
import re
import subprocess
from contextlib import contextmanager

import pytest

from networking.proto import peer_pb2 as pb
from networking.security.identity import Identity
from networking.security.pairing import Code, Invitation, PairingError, WrongCode
from networking.transport.peers import PeerClient, Unreachable
from node.base.home import cluster_key
from node.base.process import wait_for
from node.cli.invitations import offering, redeem_at
from tests.support.commands import command, command_line
from tests.support.nodes import cluster, complete, endless, send

CODE, WRONG = Code("123456789"), Code("123456780")


@contextmanager
def inviting(home, *options):
    """Run `node invite`. Yields its process, and the arguments that it shows for `node join`."""
    arguments = command_line("invite", *options, home=home)
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process, next(line.split()[2:] for line in process.stdout if "node join" in line)
        finally:
            process.kill()


async def has_taken_up(node, key):
    client = PeerClient(f"127.0.0.1:{node.peer_port}", Identity(key).credentials())
    client.rotation_deadline = math.inf
    await client.greet(pb.Greeting(), 30)
    await client.close()


@pytest.mark.slow
def test_a_code_pairs_two_running_nodes_and_a_rotation_moves_them(nodes, tmp_path, model_dir):
    ours, theirs = nodes.home, tmp_path / "theirs"
    host = nodes.start("--model-dir", model_dir, "--min-nodes", 2, name="host")
    guest = nodes.start("--model-dir", model_dir, name="guest", home=theirs)
    stays = nodes.start("--key", cluster_key(theirs), name="stays", home=tmp_path / "stays")
    guest.wait_for_members(2)
    for home, how in [
        (ours, "'guest' at .* another cluster key. .*`node invite` there"),
        (theirs, "'host' at .* another cluster key. .*`node invite` here"),
    ]:
        wait_for(lambda at=home, how=how: re.search(how, command("status", home=at).stdout), how)
    assert re.search("'host' at .*`node invite` in the larger", guest.log)
    with inviting(ours) as (inviter, (code,)):
        refused = command("join", code[:-1] + str(9 - int(code[-1])), home=theirs)
        assert refused.exit_code == 1 and "wrong" in refused.stderr
        assert cluster_key(theirs) != cluster_key(ours)
        joined = command("join", *code.split("-"), home=theirs).stdout
        assert "takes up the key" in joined and "It leaves 'stays'." in joined
        assert inviter.wait(30) == 0
    stays.stop()
    for node in (host, guest):
        wait_for(
            lambda n=node: {m["name"] for m in cluster(n)["nodes"]} == {"host", "guest"}, "both"
        )
    assert "'guest'" not in str(cluster(host)["left_out"])

    old = cluster_key(ours)
    assert send(host, "/v1/cluster/rotate-key", {"key": "guess"})[0] == 403

    async def rotate_while_connected():
        client = PeerClient(f"127.0.0.1:{host.peer_port}", Identity(old).credentials())
        await client.greet(pb.Greeting(), 30)
        rotated = await asyncio.to_thread(command, "key", "--rotate", home=theirs)
        for node in (host, guest):
            await has_taken_up(node, cluster_key(ours))
        with pytest.raises(Unreachable):
            await client.greet(pb.Greeting(), 30)
        await client.close()
        return rotated

    with endless(host):
        (before,) = cluster(host)["placements"]
        rotated = asyncio.run(rotate_while_connected())
        assert complete(host, "long") == complete(guest, "long")
        (after,) = cluster(host)["placements"]
    assert after["id"] == before["id"] and len(after["stages"]) == 2
    assert "Moved to the new key: guest, host." in rotated.stderr
    assert rotated.stdout.strip() == cluster_key(ours) == cluster_key(theirs) != old
    assert len(cluster(host)["nodes"]) == 2
    for node in (host, guest):
        assert "Traceback" not in node.log and cluster_key(ours) not in node.log


def test_without_multicast_the_invitation_shows_its_address(tmp_path):
    with inviting(tmp_path / "a", "--no-mdns") as (_, words):
        assert "node start" in command("join", *words, home=tmp_path / "b").stdout
    assert cluster_key(tmp_path / "a") == cluster_key(tmp_path / "b")


def with_invitation(scenario):
    async def run():
        invitation = Invitation(CODE, lambda: "the key", lambda left: None)
        async with offering(invitation, CODE.label, "host", ["127.0.0.1"], 0, mdns=False) as own:
            await scenario(invitation, lambda code: redeem_at(code, "guest", own.addresses), own)

    asyncio.run(run())


def test_a_code_outlasts_two_wrong_tries_and_noise_and_works_once():
    async def scenario(invitation, redeem, own):
        for noise in (b"GET / HTTP/1.1\r\n", b"\n", b"QQ==\n", b"x" * 70_000):
            reader, writer = await asyncio.open_connection("127.0.0.1", own.port)
            writer.write(noise)
            await asyncio.gather(reader.read(), return_exceptions=True)
            writer.close()
        for _ in range(2):
            with pytest.raises(WrongCode):
                await redeem(WRONG)
        assert (await redeem(CODE), await invitation.wait_for_guest()) == ("the key", "guest")
        with pytest.raises(WrongCode):
            await redeem(CODE)

    with_invitation(scenario)


def test_three_wrong_tries_end_an_invitation():
    async def scenario(invitation, redeem, own):
        await asyncio.gather(*(redeem(WRONG) for _ in range(3)), return_exceptions=True)
        with pytest.raises(WrongCode):
            await redeem(CODE)
        with pytest.raises(PairingError, match="3 wrong codes"):
            await invitation.wait_for_guest()

    with_invitation(scenario)


def test_an_expired_code_is_refused():
    async def scenario(invitation, redeem, own):
        with pytest.raises(PairingError, match="expired"):
            await invitation.wait_for_guest(seconds=0.01)
        with pytest.raises(WrongCode):
            await redeem(CODE)

    with_invitation(scenario)


@pytest.mark.parametrize("typed", ["123-456-789", " 123 456 789\r\n", "123\u2013456\u2013789."])
def test_codes_as_people_paste_them(typed):
    assert Code.parse(typed) == CODE


def test_a_short_code_is_named_as_such(tmp_path):
    assert "nine digits" in command("join", "123-456", home=tmp_path).stderr


def test_rotating_with_no_node_changes_only_this_home(tmp_path):
    old = cluster_key(tmp_path)
    rotated = command("key", "--rotate", home=tmp_path)
    assert rotated.stdout.strip() == cluster_key(tmp_path) != old and "only" in rotated.stderr
