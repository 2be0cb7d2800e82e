"""A node's options, and the parsers of their values. `--help` imports this, so it stays light."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

# Copies of the types in inference.core.spec, which is too slow to import for --help. mypy checks
# that each value here is also valid there.
Dtype = Literal["float32", "float16", "bfloat16"]
KvBits = Literal["8", "4", "turbo4", "turbo3", "turbo2"]

DEFAULT_HOME = Path("~/.ringlet")
DEFAULT_PORT = 5280
DEFAULT_DISK_CACHE = 20 * 10**9
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TLS_REQUIRED = "tls_required"  # The error code with which a node refuses plain HTTP.


class UsageError(Exception):
    """An error that the user can fix. It is shown as one line, with no traceback."""


class TlsFiles(NamedTuple):
    """The paths given as --tls-cert and --tls-key."""

    certificate: Path
    key: Path


@dataclass(frozen=True)
class Config:
    """The options of `node start`, parsed and validated. Its `--help` describes each."""

    name: str
    home: Path
    host: str | None = None
    port: int | None = None  # For HTTP. None takes the first free port from DEFAULT_PORT on.
    peer_port: int = 0  # For gRPC. 0 takes any free port.
    interface: str | None = None
    peers: tuple[str, ...] = ()
    mdns: bool = True
    key: str | None = None  # A cluster key to store in the home, in place of the one there.
    open: bool = False
    api_key: str | None = None
    tls: TlsFiles | None = None
    allowed_hosts: tuple[str, ...] = ()
    allowed_origins: tuple[str, ...] = ()
    memory: int | None = None  # The budget in bytes. None takes the device's.
    model_dirs: tuple[Path, ...] = ()
    model: str | None = None
    min_nodes: int = 1
    dtype: Dtype | None = None
    kv_bits: KvBits | None = None
    disk_cache: int = DEFAULT_DISK_CACHE  # Bytes of prefix cache on disk. 0 turns it off.
    trust_remote_code: bool = False
    allow_tensor_parallel: bool = False
    wire: bool = True  # Keep weights in physical memory, on Metal.
    ttl: float | None = None  # Seconds after which an idle model is unloaded.
    download: bool = True  # Whether a client's request may download a model.
    allow_image_urls: bool = False


def machine_name() -> str:
    return os.uname().nodename.removesuffix(".local")


def parse_size(text: str) -> int:
    """Parse a size like `1.5GB` into bytes. MB and GB are powers of 1000, MiB and GiB of 1024."""
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i)?)?b?", text.strip().lower())
    if match:
        number, prefix, binary = match.groups()
        scale: int = (1024 if binary else 1000) ** (" kmgt".index(prefix or " "))
        # A bare 16 surely means gigabytes, but we don't guess.
        if (size := round(float(number) * scale)) >= 1000:
            return size
    raise UsageError(f"{text!r} is not a size. Write it like 320MB, 1.5GB or 48GiB.")


def parse_disk_cache(text: str | None) -> int:
    """Parse --disk-cache into bytes: a size, or 0 for `off` and its synonyms."""
    if not text:
        return DEFAULT_DISK_CACHE
    is_off = re.fullmatch(r"off|no|none|false|0+ ?[kmgt]?i?b?", text.strip().lower())
    return 0 if is_off else parse_size(text)


def format_size(size: float) -> str:
    """Format bytes in decimal units with three significant digits, like `1.5 GB`."""
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"


def parse_peer(text: str) -> str:
    """Validate a `HOST:PORT`, whose host is a name, an IPv4 address or a bracketed IPv6 address."""
    host = r"(?:[\w-]{1,63}\.)*[\w-]{1,63}\.?|\[[0-9a-fA-F:.]+(?:%\w+)?\]"
    match = re.fullmatch(rf"({host}):(\d{{1,5}})", text.strip(), re.ASCII)
    if not match or not 0 < int(match[2]) < 65536:
        raise UsageError(f"--peer takes HOST:PORT, with that node's --peer-port, not {text!r}.")
    return match[0]


def parse_api_key(text: str) -> str:
    if not (key := text.strip()) or not key.isprintable():
        raise UsageError("--api-key takes printable characters, at least one.")
    return key


def parse_tls_files(certificate: Path | None, key: Path | None) -> TlsFiles | None:
    if certificate and key:
        return TlsFiles(expanded(certificate), expanded(key))
    if certificate or key:
        raise UsageError("Give both --tls-cert and --tls-key. They may be the same file.")
    return None


def expanded(path: Path) -> Path:
    """Expand a leading `~` or `~user`, raising UsageError for an unknown user."""
    try:
        return path.expanduser()
    except RuntimeError as error:
        raise UsageError(f"{str(path)!r} begins with the home of an unknown user.") from error


def usable_addresses(interface: str | None) -> list[str]:
    """The IPv4 addresses of `interface`, or of all if None. Raises UsageError if it finds none."""
    # Too slow to import for --help.
    from networking.discovery.interfaces import addresses_of, interfaces_up

    if addresses := addresses_of(interface):
        return addresses
    up = ", ".join(interfaces_up()) or "none"
    wanted = f"Interface {interface!r} is not" if interface else "No interface is"
    raise UsageError(f"{wanted} up with an IPv4 address. Those that are: {up}.")
