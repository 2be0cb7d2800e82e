"""Files from the Hugging Face Hub, through its own client and cache. These calls block."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub as hf
from huggingface_hub import constants, errors
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]


class NoSuchRepo(Exception):
    pass


class HubRefused(Exception):
    """The repo is there, and this user may not have it."""


class HubUnavailable(Exception):
    pass


def is_repo_id(name: str) -> bool:
    try:
        validate_repo_id(name)
    except errors.HFValidationError:
        return False
    return "/" in name


def cached_snapshot(repo: str, marker: str) -> Path | None:
    """The cached folder of the repo's main branch, if it has the file `marker`."""
    found = hf.try_to_load_from_cache(repo, marker)
    return Path(found).parent if isinstance(found, str) else None


def cached_repos() -> list[str]:
    folders = Path(constants.HF_HUB_CACHE).glob("models--*--*")
    names = (folder.name.removeprefix("models--").replace("--", "/") for folder in folders)
    return sorted(filter(is_repo_id, names))


def list_files(repo: str, revision: str | None) -> list[str]:
    with _translated():
        return [file.rfilename for file in hf.model_info(repo, revision=revision).siblings or []]


def download(repo: str, files: Sequence[str], revision: str | None) -> None:
    with _translated():
        for name in files:
            hf.hf_hub_download(repo, name, revision=revision)


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError as error:
        raise HubRefused("it is gated: accept its terms there and set HF_TOKEN") from error
    except errors.HfHubHTTPError as error:
        # The Hub does not tell a missing repo from a private one.
        missing = error.response.status_code in (401, 403, 404)
        raise (NoSuchRepo if missing else HubUnavailable)(str(error)) from error
    except Exception as error:  # Its HTTP library, and so its errors, vary with its version.
        raise HubUnavailable(str(error)) from error
