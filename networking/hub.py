"""The Hugging Face Hub, through its own client. Nothing here writes its cache. Calls block."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub as hf
from huggingface_hub import constants, errors
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    hf_raise_for_status,
    http_stream_backoff,
    validate_repo_id,
)

RETRIES = 3


class NoSuchRepo(Exception):
    pass


class HubRefused(Exception):
    """The repo is there, and this user may not have it."""


class HubUnavailable(Exception):
    pass


class BrokeOff(HubUnavailable):
    """An answer began and did not finish, which the Hub's client does not retry."""


def is_repo_id(name: str) -> bool:
    try:
        validate_repo_id(name)
    except errors.HFValidationError:
        return False
    return "/" in name


def cached_snapshots(marker: str) -> dict[str, Path]:
    """By repo, the main branches that have the file `marker`. Each folder is named by commit."""
    folders = Path(constants.HF_HUB_CACHE).glob("models--*--*")
    names = (folder.name.removeprefix("models--").replace("--", "/") for folder in folders)
    found = {repo: hf.try_to_load_from_cache(repo, marker) for repo in filter(is_repo_id, names)}
    return {repo: Path(path).parent for repo, path in found.items() if isinstance(path, str)}


def list_files(repo: str, commit: str | None) -> tuple[str, list[str]]:
    """A commit, by default the main branch's, and its files."""
    with _translated():
        info = hf.model_info(repo, revision=commit, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT)
    if not info.sha:
        raise HubUnavailable("it names no commit")
    return info.sha, [file.rfilename for file in info.siblings or []]


def read(repo: str, commit: str, name: str, span: range, *, ranged: bool) -> tuple[bytes, int]:
    """The bytes of a file that lie in `span`, and its size.

    Unless `ranged`, the span starts at 0 and should hold the whole file.
    """
    url = hf.hf_hub_url(repo, name, revision=commit)
    headers = build_hf_headers(library_name="ringlet")
    if ranged:
        headers |= {"Range": f"bytes={span.start}-{span.stop - 1}", "Accept-Encoding": "identity"}
    timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
    with (
        _translated(),
        http_stream_backoff("GET", url, headers=headers, timeout=timeout, max_retries=RETRIES) as r,
    ):
        hf_raise_for_status(r)
        sent = re.fullmatch(rf"bytes {span.start}-\d+/(\d+)", r.headers.get("Content-Range", ""))
        if ranged and not sent:
            raise HubUnavailable("it does not serve byte ranges")
        data = bytearray()
        with _translated(BrokeOff):
            for part in r.iter_bytes():
                data += part
                if len(data) > len(span):
                    raise HubUnavailable(f"{name} is larger than {len(span)} bytes")
    size = int(sent[1]) if sent else len(data)
    if span.start + len(data) != min(span.stop, size):
        raise BrokeOff(f"it sent only a part of {name}")
    return bytes(data), size


@contextmanager
def _translated(otherwise: type[HubUnavailable] = HubUnavailable) -> Iterator[None]:
    try:
        yield
    except HubUnavailable:
        raise
    except errors.GatedRepoError as error:
        raise HubRefused("it is gated: accept its terms there and set HF_TOKEN") from error
    except errors.HfHubHTTPError as error:
        # The Hub does not tell a missing repo from a private one.
        missing = error.response.status_code in (401, 403, 404)
        raise (NoSuchRepo if missing else HubUnavailable)(str(error)) from error
    except Exception as error:  # Its HTTP library, and so its errors, vary with its version.
        raise otherwise(str(error)) from error
