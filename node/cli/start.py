"""`node start`: turns the options into a Config, and runs a node with it."""

import os
import sys
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from node.base.config import (
    DEFAULT_HOME,
    Config,
    Dtype,
    KvBits,
    UsageError,
    expanded,
    machine_name,
    parse_api_key,
    parse_disk_cache,
    parse_peer,
    parse_size,
    parse_tls_files,
    usable_addresses,
)
from node.cli.common import PORT_SETTINGS, Home, checked_ttl, env_option, one_line_errors

if TYPE_CHECKING:
    from node.base.log_file import LogFile

M_ARENA_MAX = -8  # From malloc.h.


def start(
    context: typer.Context,
    name: Annotated[
        str | None, env_option("--name", "Shown to people. Default: the host's.")
    ] = None,
    home: Home = DEFAULT_HOME,
    host: Annotated[str | None, env_option("--host", "The HTTP API's address.")] = None,
    port: Annotated[
        int | None,
        env_option("--port", "The HTTP API's. Default: 5280, or the next free.", **PORT_SETTINGS),
    ] = None,
    peer_port: Annotated[
        int, env_option("--peer-port", "For peers. 0 is any free.", **PORT_SETTINGS)
    ] = 0,
    interface: Annotated[
        str | None, env_option("--interface", "Listen and announce only there.", metavar="NAME")
    ] = None,
    peer: Annotated[
        list[str] | None, env_option("--peer", "A known peer. Repeatable.", metavar="HOST:PORT")
    ] = None,
    no_mdns: Annotated[bool, env_option("--no-mdns", "Neither announce nor browse.")] = False,
    key: Annotated[
        str | None, env_option("--key", "Join this key's cluster, and remember it.")
    ] = None,
    open_: Annotated[
        bool, env_option("--open", "Cluster with any --open node, with no key.")
    ] = False,
    api_key: Annotated[
        str | None, env_option("--api-key", "Required of every HTTP client, loopback too.")
    ] = None,
    tls_cert: Annotated[
        Path | None,
        env_option("--tls-cert", "Serve only HTTPS, with this PEM certificate.", metavar="FILE"),
    ] = None,
    tls_key: Annotated[
        Path | None, env_option("--tls-key", "The certificate's private key.", metavar="FILE")
    ] = None,
    allow_host: Annotated[
        list[str] | None, env_option("--allow-host", "Another name of this node. Repeatable.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, env_option("--allow-origin", "A site that may call the API. Repeatable.")
    ] = None,
    memory: Annotated[
        str | None,
        env_option("--memory", "Budget, like 24GB. Default: the device's.", metavar="SIZE"),
    ] = None,
    model_dir: Annotated[
        list[Path] | None, env_option("--model-dir", "Local models. Repeatable.", metavar="DIR")
    ] = None,
    model: Annotated[
        str | None, env_option("--model", "Load at start; also the default model.", metavar="ID")
    ] = None,
    min_nodes: Annotated[
        int, env_option("--min-nodes", "Split over at least this many nodes.", min=1, max=1024)
    ] = 1,
    dtype: Annotated[
        Dtype | None, env_option("--dtype", "Default: the checkpoint's; float32 on the CPU.")
    ] = None,
    kv_bits: Annotated[
        KvBits | None,
        env_option("--kv-bits", "Quantize KV caches, which is lossy.", case_sensitive=False),
    ] = None,
    disk_cache: Annotated[
        str | None,
        env_option("--disk-cache", "For the prefix cache, or off. Default: 20GB.", metavar="SIZE"),
    ] = None,
    trust_remote_code: Annotated[
        bool, env_option("--trust-remote-code", "Run code in local models' folders.")
    ] = False,
    allow_tensor_parallel: Annotated[
        bool, env_option("--allow-tensor-parallel", "Offer tensor mode, which is not encrypted.")
    ] = False,
    no_wire: Annotated[
        bool, env_option("--no-wire", "On Metal, let macOS page weights out. Slower.")
    ] = False,
    ttl: Annotated[
        float | None,
        env_option("--ttl", "Unload a model that is idle this long.", metavar="SECONDS"),
    ] = None,
    no_download: Annotated[
        bool, env_option("--no-download", "Let no request download a model.")
    ] = False,
    allow_image_urls: Annotated[
        bool, env_option("--allow-image-urls", "Fetch images that requests give by URL.")
    ] = False,
) -> None:
    """Run a node."""
    with one_line_errors():
        if open_ and key:
            raise UsageError("--open uses no key. Give either it or --key.")
        config = Config(
            name=name or machine_name(),
            home=home,
            host=host,
            port=port,
            peer_port=peer_port,
            interface=interface,
            peers=tuple(parse_peer(p) for given in peer or () for p in given.split(",") if p),
            mdns=not no_mdns,
            key=key,
            open=open_,
            api_key=None if api_key is None else parse_api_key(api_key),
            tls=parse_tls_files(tls_cert, tls_key),
            allowed_hosts=tuple(allow_host or ()),
            allowed_origins=tuple(allow_origin or ()),
            memory=parse_size(memory) if memory else None,
            model_dirs=tuple(map(checked_folder, model_dir or ())),
            model=model,
            min_nodes=min_nodes,
            dtype=dtype,
            kv_bits=kv_bits,
            disk_cache=parse_disk_cache(disk_cache),
            trust_remote_code=trust_remote_code,
            allow_tensor_parallel=allow_tensor_parallel,
            wire=not no_wire,
            ttl=checked_ttl(ttl),
            download=not no_download,
            allow_image_urls=allow_image_urls,
        )
        action = context.obj or _run  # `check_options` passes a check in place of running.
        action(config)


def check_options(arguments: list[str]) -> None:
    """Validate `arguments` as `node start` would, without starting a node."""
    start_only = typer.Typer(add_completion=False)
    start_only.command()(start)
    command = typer.main.get_command(start_only)
    with command.make_context("node start", arguments, obj=_check) as context:
        command.invoke(context)


def _check(config: Config) -> None:
    from node.base.tls import load_certificate

    usable_addresses(config.interface)
    if config.tls:
        load_certificate(config.tls)


def checked_folder(path: Path) -> Path:
    """Resolve a --model-dir to an absolute path, which must be an existing folder."""
    if not (folder := expanded(path).resolve()).is_dir():
        raise UsageError(f"--model-dir {str(path)!r} is not a folder.")
    return folder


def _run(config: Config) -> None:
    """Set up the process, run the node until it stops, and exit. Never returns."""
    import asyncio
    import ctypes
    import platform
    import traceback
    from importlib import metadata

    from node.base.log_file import STDERR, STDOUT

    # glibc cannot fully release a per-thread arena. CUDA keeps no tensors there, and its threads
    # would wait for the one arena's lock, which costs a tenth or more of the decoding speed.
    if platform.libc_ver()[0] == "glibc" and not any(metadata.distributions(name="mlx-cuda-13")):
        ctypes.CDLL(None).mallopt(M_ARENA_MAX, 1)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    log_file = _set_up_logging(config)
    from node.app import run_node

    def announce(text: str) -> None:
        print(text, flush=True)
        if STDOUT not in log_file.streams:
            log_file.write(f"{text}\n")

    # After an error, a loop left to the garbage collector may print a traceback as Python exits.
    with closing(asyncio.new_event_loop()) as loop:
        try:
            loop.run_until_complete(run_node(config, announce))
        except Exception as error:
            if STDERR not in log_file.streams:
                is_expected = isinstance(error, UsageError | OSError)
                log_file.write(f"Error: {error}\n" if is_expected else traceback.format_exc())
            raise
        # Threads may be deep in a load or a download, which nothing can interrupt.
        sys.stdout.flush()
        os._exit(0)


def _set_up_logging(config: Config) -> "LogFile":
    """Log to the home's file, and to stderr unless that is the same file."""
    import logging

    from node.base.log_file import STDERR, LogFile

    log_file, root = LogFile(config.home), logging.getLogger()
    if STDERR not in log_file.streams:
        logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%X")
    layout = "%(asctime)s %(node)s %(levelname)s %(message)s"
    log_file.setFormatter(logging.Formatter(layout, "%Y-%m-%d %X", defaults={"node": config.name}))
    root.addHandler(log_file)
    for package in ("node", "inference", "networking"):
        logging.getLogger(package).setLevel(logging.INFO)
    return log_file
