"""Blocking reads from the Hugging Face Hub, through huggingface_hub.

The local Hugging Face cache is read but never written. Retrying is left to the caller.
"""

import re
import time
from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any

import huggingface_hub as hf
from huggingface_hub import constants, errors
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    hf_raise_for_status,
    parse_ratelimit_headers,
    validate_repo_id,
)

_TRANSIENT_STATUSES = (408, 425, *range(500, 600))


class NoSuchRepo(Exception):
    """The repo does not exist, or is private and this user cannot see it."""


class HubRefused(Exception):
    """The repo is gated, and this user has not been granted access."""


class HubUnavailable(Exception):
    """The Hub cannot be reached, or its response cannot be used."""


class Interrupted(HubUnavailable):
    """A transient error worth retrying: no connection, a server error or a truncated response."""

    def __init__(self, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after  # Seconds, if the Hub named any.


class RateLimited(Interrupted):
    """The Hub answered 429."""


@dataclass(frozen=True)
class RepoFile:
    """What the Hub lists of a file. A mirror may give neither value."""

    size: int | None = None
    content_id: str | None = None  # Its SHA-256 if it is in Git LFS, and else its Git blob id.


@dataclass(frozen=True)
class RepoListing:
    """The files of one commit, by name."""

    repo: str
    commit: str
    files: dict[str, RepoFile]


@dataclass(frozen=True)
class FoundRepo:
    """One result of a search."""

    id: str
    downloads: int  # In the last 30 days.
    names: tuple[str, ...]  # Of its files. Empty if the Hub gave none.
    config: dict[str, Any]  # The few keys of its config.json that the Hub indexes.


def is_repo_id(name: str) -> bool:
    """Whether `name` is a valid repo id of the form `owner/name`."""
    try:
        validate_repo_id(name)
    except errors.HFValidationError:
        return False
    return "/" in name


def cached_snapshots(marker: str) -> dict[str, Path]:
    """The main-branch snapshots in the local Hugging Face cache that contain the file `marker`.

    Returns each snapshot's folder by repo id. A folder's name is its commit hash.
    """
    folders = Path(constants.HF_HUB_CACHE).glob("models--*--*")
    names = (folder.name.removeprefix("models--").replace("--", "/") for folder in folders)
    found = {repo: hf.try_to_load_from_cache(repo, marker) for repo in filter(is_repo_id, names)}
    return {repo: Path(path).parent for repo, path in found.items() if isinstance(path, str)}


def list_files(repo: str, commit: str | None, *, with_metadata: bool = False) -> RepoListing:
    """The files of `commit`, or of the main branch's head if it is None."""
    timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
    with _translate_errors():
        info = hf.model_info(repo, revision=commit, timeout=timeout, files_metadata=with_metadata)
    if not info.sha:
        raise HubUnavailable("it names no commit")
    files = {
        file.rfilename: RepoFile(file.size, file.lfs.sha256 if file.lfs else file.blob_id)
        for file in info.siblings or []
    }
    return RepoListing(repo, info.sha, files)


def search(text: str, tag: str, limit: int, timeout: float) -> list[FoundRepo]:
    """The most downloaded repos with `tag` whose ids match `text`.

    This is the first request of `hf.list_models`, which itself retries for long when offline.
    """
    expand = ["config", "downloads", "siblings"]
    query: dict[str, Any] = {"search": text, "filter": tag, "sort": "downloads", "limit": limit}
    with _translate_errors():
        response = hf.get_session().get(
            f"{constants.ENDPOINT}/api/models",
            params=query | {"expand": expand},
            headers=build_hf_headers(library_name="ringlet"),
            timeout=timeout,
        )
        hf_raise_for_status(response)
    try:
        return [
            FoundRepo(
                info.id,
                int(info.downloads or 0),
                tuple(str(file.rfilename) for file in info.siblings or []),
                dict(info.config or {}),
            )
            for info in (hf.ModelInfo(**item) for item in response.json()[:limit])  # type: ignore[no-untyped-call]
            if is_repo_id(info.id)
        ]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise HubUnavailable("its answer is not a list of models") from error


def read(repo: str, commit: str, name: str, span: range, *, ranged: bool) -> tuple[bytes, int]:
    """Return the bytes of the file `name` that lie in `span`, and the file's total size.

    Without `ranged` no Range header is sent, so `span` must start at 0 and cover the whole file.
    """
    data = bytearray()
    with _get(repo, commit, name, span, ranged=ranged) as (chunks, size):
        for chunk in chunks:
            data += chunk
    if size is not None and span.start + len(data) != min(span.stop, size):
        raise Interrupted(f"it sent only a part of {name}")
    return bytes(data), len(data) if size is None else size


def stream(repo: str, commit: str, name: str, span: range) -> Generator[bytes]:
    """Yield the bytes in `span` of the file `name` as they arrive, from one range request."""
    received = 0
    with _get(repo, commit, name, span, ranged=True) as (chunks, size):
        if size is not None and size < span.stop:
            raise HubUnavailable(f"{name} is shorter than its header says")
        for chunk in chunks:
            received += len(chunk)
            yield chunk
    if received < len(span):
        raise Interrupted(f"it sent only a part of {name}")


def retry_after(headers: Mapping[str, str], now: float) -> float | None:
    """The seconds to wait, by Retry-After or an exhausted RateLimit header, whichever is longer.

    `now` is a Unix time, since Retry-After may be a date.
    """
    waits: list[float] = []
    if (limit := parse_ratelimit_headers(headers)) and not limit.remaining:
        waits.append(limit.reset_in_seconds + 1)  # The header's value is rounded down.
    value = headers.get("retry-after", "").strip()
    with suppress(ValueError, OverflowError):
        is_number = value.isdecimal()
        waits.append(float(value) if is_number else parsedate_to_datetime(value).timestamp() - now)
    return max(waits, default=None)


@contextmanager
def _get(
    repo: str, commit: str, name: str, span: range, *, ranged: bool
) -> Iterator[tuple[Iterator[bytes], int | None]]:
    """Open a download. Yields its chunks and, for a range request, the file's total size."""
    url = hf.hf_hub_url(repo, name, revision=commit)
    headers = build_hf_headers(library_name="ringlet")
    if ranged:
        headers |= {"Range": f"bytes={span.start}-{span.stop - 1}", "Accept-Encoding": "identity"}

    def bounded(chunks: Iterator[bytes]) -> Iterator[bytes]:
        received = 0
        for chunk in chunks:
            if (received := received + len(chunk)) > len(span):
                raise HubUnavailable(f"{name} is larger than {len(span)} bytes")
            yield chunk

    # huggingface_hub's own retries are not used: they sleep without reporting it, and close the
    # session while other threads use it.
    timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
    with (
        _translate_errors(),
        hf.get_session().stream("GET", url, headers=headers, timeout=timeout) as response,
    ):
        hf_raise_for_status(response)
        content_range = re.fullmatch(
            rf"bytes {span.start}-\d+/(\d+)", response.headers.get("Content-Range", "")
        )
        if ranged and not content_range:
            raise HubUnavailable("it does not serve byte ranges")
        yield bounded(response.iter_bytes()), int(content_range[1]) if content_range else None


@contextmanager
def _translate_errors() -> Iterator[None]:
    """Raise huggingface_hub's and its HTTP library's errors as this module's exceptions."""
    try:
        hf.get_session()
    except (ValueError, OSError) as error:
        raise HubUnavailable(f"check the proxy and certificate variables: {error}") from error
    try:
        yield
    except HubUnavailable:
        raise
    except errors.OfflineModeIsEnabled as error:
        raise HubUnavailable(str(error)) from error
    except errors.GatedRepoError as error:
        raise HubRefused("it is gated: accept its terms there and set HF_TOKEN") from error
    except errors.HfHubHTTPError as error:
        status, wait = error.response.status_code, retry_after(error.response.headers, time.time())
        if status == 429:
            wait_note = f", and asks for a wait of {wait:.0f} s" if wait else ""
            message = f"it is limiting requests{wait_note}. With HF_TOKEN set, it allows more."
            raise RateLimited(message, wait) from error
        if status in _TRANSIENT_STATUSES:
            raise Interrupted(str(error), wait) from error
        # The Hub does not tell a missing repo from a private one.
        raise (NoSuchRepo if status in (401, 403, 404) else HubUnavailable)(str(error)) from error
    except Exception as error:  # huggingface_hub's HTTP library varies with its version.
        raise Interrupted(str(error)) from error
