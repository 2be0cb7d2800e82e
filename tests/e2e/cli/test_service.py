"""launchd and systemd are stand-ins here, and every file goes to a temporary folder."""

import asyncio
import json
import os
import plistlib
import subprocess
from pathlib import Path

import psutil
import pytest
from typer.testing import CliRunner

from node.app import stay_awake
from node.base.home import cluster_key, new_key
from node.base.process import wait_for
from node.cli import app
from tests.support.certificates import write_certificate
from tests.support.commands import command, fake_mac, program
from tests.support.nodes import endless, send


@pytest.fixture(autouse=True)
def isolated_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setattr("node.cli.service_managers.this_mac", lambda: None)
    program(tmp_path / "bin/systemctl", f'echo "$*" >> "{tmp_path}/calls"')
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.defpath}")


def service(*arguments):
    return CliRunner().invoke(app, ["service", *arguments], catch_exceptions=False).stdout


def test_systemd(tmp_path):
    home, unit = tmp_path / "home", tmp_path / "config/systemd/user/ringlet.service"
    options = ("--name", '50% "$HOME"\nx', "--key", key := new_key(), "--api-key", "s3cret")
    tls = write_certificate(tmp_path / "tls")
    options += ("--tls-cert", tls.certificate, "--tls-key", tls.key)
    assert command("service", "install", *options, home=home).exit_code == 0
    assert f'"--tls-cert" "{tls.certificate}" "--tls-key" "{tls.key}"' in unit.read_text()
    (start,) = (line for line in unit.read_text().splitlines() if line.startswith("ExecStart="))
    assert r'"--name" "50%% \x22$$HOME\x22\x0ax"' in start and "s3cret" not in start
    assert 'Environment="RINGLET_API_KEY=s3cret"' in unit.read_text()
    assert cluster_key(home) == key and key not in unit.read_text()
    assert unit.stat().st_mode & 0o777 == 0o600
    status = json.loads(service("status", "--json"))
    assert status == {"installed": True, "running": True, "path": str(unit)}
    assert "removed" in service("uninstall") and not unit.exists()
    assert "Not installed" in service("status") and "None" in service("uninstall")
    calls = (tmp_path / "calls").read_text().replace("--user ", "").splitlines()
    assert calls[1:4] == ["daemon-reload", "enable ringlet", "restart ringlet"]
    assert "disable --now ringlet" in calls


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--memory", "lots"], "320MB"),
        (["--prot", "1"], "--prot"),
        (["--key", "ours"], "guessed"),
        (["--tls-cert", "c"], "both"),
        (["--tls-cert", "c", "--tls-key", "k"], "cannot be read"),
    ],
)
def test_a_bad_option_installs_nothing(tmp_path, options, cause):
    result = command("service", "install", *options, home=tmp_path / "home")
    assert result.exit_code and cause in result.stderr
    assert not (tmp_path / "config").exists() and not (tmp_path / "calls").exists()


def test_an_error_from_systemctl_is_shown(tmp_path):
    program(tmp_path / "bin/systemctl", "echo Failed to connect to bus >&2; exit 1")
    result = command("service", "install", home=tmp_path / "home")
    assert "Failed to connect to bus" in result.stderr and not (tmp_path / "config").exists()


def test_launchd_as_agent_and_then_as_daemon(tmp_path, monkeypatch):
    mac = fake_mac(tmp_path / "mac")
    monkeypatch.setattr("node.cli.service_managers.this_mac", lambda: mac)
    agent = tmp_path / "Library/LaunchAgents/ringlet.plist"
    daemon = mac.root / "Library/LaunchDaemons/ringlet.plist"
    for _ in range(2):  # Installing again replaces it.
        options = ("--name", "<a & b>", "--port", 0, "--no-mdns")
        assert command("service", "install", *options, home=tmp_path / "home").exit_code == 0
    job = plistlib.loads(agent.read_bytes())
    assert job["ProcessType"] == "Interactive" and "and running" in service("status")

    log = Path(job["StandardOutPath"])
    launch = {"env": job["EnvironmentVariables"], "cwd": job["WorkingDirectory"]}
    with (
        log.open("w") as out,
        subprocess.Popen(job["ProgramArguments"], stdout=out, **launch) as node,
    ):
        try:
            wait_for(lambda: "<a & b> is serving" in log.read_text(), "the job's node")
        finally:
            node.terminate()
    assert log.read_text().count("is serving") == 1
    assert node.returncode == 0  # Or launchd would start it again.

    assert command("service", "install", "--daemon", home=tmp_path / "home").exit_code == 0
    assert plistlib.loads(daemon.read_bytes())["UserName"] and not agent.exists()
    assert f"launchctl bootstrap system {daemon}" in (mac.root / "calls").read_text()
    assert "removed" in service("uninstall")
    assert not daemon.exists() and not (mac.root / "loaded").exists()


def test_a_mac_is_kept_awake_only_while_working(tmp_path, monkeypatch):
    monkeypatch.setattr("node.app.AWAKE_POLL_SECONDS", 0.01)
    work, pid = [], tmp_path / "pid"

    async def until(condition):
        return await asyncio.to_thread(wait_for, condition, "caffeinate")

    async def scenario():
        watching = asyncio.create_task(stay_awake(fake_mac(tmp_path), lambda: bool(work)))
        await asyncio.sleep(0.05)
        assert not pid.exists()
        for end in (work.clear, watching.cancel):
            work.append("a reply")
            holder = int(await until(lambda: pid.exists() and pid.read_text()))
            end()
            await until(lambda holder=holder: not psutil.pid_exists(holder))
            pid.unlink()

    asyncio.run(scenario())
    assert (tmp_path / "calls").read_text() == f"caffeinate -i -w {os.getpid()}\n" * 2


@pytest.mark.slow
def test_a_node_on_a_mac_stays_awake_for_a_reply_and_has_its_bonjour_name(
    nodes, model_dir, tmp_path
):
    fake_mac(tmp_path)
    program(tmp_path / "usr/sbin/scutil", "echo Studio")
    faking = f"import node.base.macos as m; m.this_mac = lambda: m.Mac(m.Path('{tmp_path}'))"
    (tmp_path / "sitecustomize.py").write_text(faking)
    options = ("--no-mdns", "--model-dir", model_dir)
    node, pid = nodes.start(*options, environment={"PYTHONPATH": str(tmp_path)}), tmp_path / "pid"
    assert node.url and not pid.exists()
    for host, status in (("studio.local", 200), ("other.local", 403)):
        assert send(node, "/health", headers={"Host": host})[0] == status
    with endless(node):
        wait_for(lambda: pid.exists() and pid.read_text(), "caffeinate")
    wait_for(lambda: not psutil.pid_exists(int(pid.read_text())), "its end")
    assert f"caffeinate -i -w {node.process.pid}" in (tmp_path / "calls").read_text()
