"""Installing a node as a service of launchd on macOS, or of systemd on Linux."""

import os
import plistlib
import pwd
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from node.base.config import UsageError
from node.base.macos import Mac, this_mac

SERVICE_NAME = "ringlet"
STOP_SECONDS = 60  # The time that a stopping node gets to drain before it is killed.


@dataclass(frozen=True)
class ServiceSpec:
    """The command that a service runs, and its environment."""

    command: Sequence[str]
    variables: Mapping[str, str]
    folder: Path  # The working directory.
    log: Path  # Takes the standard streams under launchd. systemd has its journal.


class Launchd:
    """The ringlet job in launchd, whose plist is at `path`.

    An agent starts at login. A daemon starts at boot, takes sudo to install, and needs no Local
    Network permission.
    """

    def __init__(self, mac: Mac, *, daemon: bool) -> None:
        self._mac, self._daemon = mac, daemon
        self._domain = "system" if daemon else f"gui/{os.getuid()}"
        folder = (
            mac.root / "Library/LaunchDaemons" if daemon else Path.home() / "Library/LaunchAgents"
        )
        self.path = folder / f"{SERVICE_NAME}.plist"

    def install(self, spec: ServiceSpec) -> str:
        """Write the plist and start the job, replacing any earlier. Returns advice to print."""
        job = {
            "Label": SERVICE_NAME,
            "ProgramArguments": list(spec.command),
            "EnvironmentVariables": dict(spec.variables),
            "WorkingDirectory": str(spec.folder),
            "StandardOutPath": str(spec.log),
            "StandardErrorPath": str(spec.log),
            "RunAtLoad": True,
            "KeepAlive": {"SuccessfulExit": False},  # Restart after a crash, not after /shutdown.
            "ExitTimeOut": STOP_SECONDS,
            "ProcessType": "Interactive",  # macOS throttles background jobs severalfold.
        }
        self._unload()
        if self._daemon:
            with tempfile.NamedTemporaryFile() as temporary:
                plistlib.dump(job | {"UserName": pwd.getpwuid(os.getuid()).pw_name}, temporary)
                temporary.flush()
                _check(self._mac.sudo("install", "-m", "600", temporary.name, str(self.path)))
        else:
            _write_private(self.path, plistlib.dumps(job))
        _check(self._launchctl("bootstrap", self._domain, str(self.path)))
        advice = (
            "macOS may deny it Local Network access without asking. Run `node status`, which says "
            "if it has. With --daemon it needs no permission."
        )
        return f"`node logs` shows its log, {spec.log}." + ("" if self._daemon else f"\n{advice}")

    def uninstall(self) -> None:
        self._unload()
        if self._daemon:
            _check(self._mac.sudo("rm", str(self.path)))
        else:
            self.path.unlink()

    def is_running(self) -> bool:
        return bool(re.search(r"^\s*state = running$", self._describe_job().stdout, re.MULTILINE))

    def _unload(self) -> None:
        """Stop the job if it is loaded, and wait until launchd has removed it."""
        if self._describe_job().returncode == 0:
            self._launchctl("bootout", f"{self._domain}/{SERVICE_NAME}")
        # bootout may return while the job still stops, and a bootstrap would then fail.
        deadline = time.monotonic() + STOP_SECONDS + 5
        while self._describe_job().returncode == 0:
            if time.monotonic() > deadline:
                raise UsageError(f"launchd did not stop {self._domain}/{SERVICE_NAME}.")
            time.sleep(0.2)

    def _describe_job(self) -> subprocess.CompletedProcess[str]:
        return self._mac.launchctl("print", f"{self._domain}/{SERVICE_NAME}", as_root=False)

    def _launchctl(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        return self._mac.launchctl(*arguments, as_root=self._daemon)


class Systemd:
    """The ringlet user service in systemd, whose unit file is at `path`."""

    def __init__(self) -> None:
        config_home = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
        self.path = config_home / "systemd/user" / f"{SERVICE_NAME}.service"

    def install(self, spec: ServiceSpec) -> str:
        """Write the unit file, then enable and restart the service. Returns advice to print."""
        _check(self._systemctl("show-environment"))  # Whether there is a manager to talk to.
        _write_private(self.path, unit_file(spec).encode())
        for arguments in (["daemon-reload"], ["enable", SERVICE_NAME], ["restart", SERVICE_NAME]):
            _check(self._systemctl(*arguments))
        return (
            f"Its log: `node logs`, or journalctl --user -u {SERVICE_NAME}\n"
            "To keep it running while you are logged out: loginctl enable-linger"
        )

    def uninstall(self) -> None:
        _check(self._systemctl("disable", "--now", SERVICE_NAME))
        self.path.unlink()
        _check(self._systemctl("daemon-reload"))

    def is_running(self) -> bool:
        return self._systemctl("is-active", SERVICE_NAME).returncode == 0

    def _systemctl(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        if not shutil.which("systemctl"):
            raise UsageError("This machine has neither launchd nor systemd. Use `node start`.")
        return subprocess.run(["systemctl", "--user", *arguments], capture_output=True, text=True)


def unit_file(spec: ServiceSpec) -> str:
    """The text of the systemd unit. `%` and `$` are doubled where systemd would expand them."""
    program_path, *arguments = map(_quoted, spec.command)
    lines = [
        "[Unit]",
        "Description=ringlet node",
        "",
        "[Service]",
        f"ExecStart={program_path} {' '.join(arguments).replace('$', '$$')}",
        f"WorkingDirectory={str(spec.folder).replace('%', '%%')}",
        *(f"Environment={_quoted(f'{k}={v}')}" for k, v in spec.variables.items()),
        "Restart=on-failure",
        "RestartSec=5",
        f"TimeoutStopSec={STOP_SECONDS}",
        "",
        "[Install]",
        "WantedBy=default.target",
    ]
    return "\n".join(lines) + "\n"


def service_manager(*, daemon: bool = False) -> Launchd | Systemd:
    """The service manager of this platform."""
    if mac := this_mac():
        return Launchd(mac, daemon=daemon)
    if daemon:
        raise UsageError("--daemon is for macOS. Here, use `loginctl enable-linger`.")
    return Systemd()


def installed_service() -> Launchd | Systemd | None:
    """The manager that has a ringlet service installed, or None."""
    candidates = (
        [service_manager(), service_manager(daemon=True)] if this_mac() else [service_manager()]
    )
    return next((candidate for candidate in candidates if candidate.path.exists()), None)


def _quoted(text: str) -> str:
    """Quote `text` as one word of a systemd unit file."""
    escaped = re.sub(r'[\x00-\x1f"\\]', lambda match: f"\\x{ord(match[0]):02x}", text)
    return '"' + escaped.replace("%", "%%") + '"'


def _write_private(path: Path, content: bytes) -> None:
    """Write a file that only its owner can read, since it may hold an API key."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    path.chmod(0o600)
    path.write_bytes(content)


def _check(result: subprocess.CompletedProcess[str]) -> None:
    if result.returncode:
        command = " ".join(map(str, result.args))
        raise UsageError(f"`{command}` failed: {(result.stderr or result.stdout).strip()}")
