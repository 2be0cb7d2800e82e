"""The list of models in Anthropic's shape, which a client asks for by its version header."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime

from pydantic import Field

from node.api.common.body import Body, Json


class Page(Body):
    """The query that asks for part of the list."""

    limit: int = Field(default=1000, ge=1, le=1000)
    after_id: str | None = None
    before_id: str | None = None


def is_anthropic_client(headers: Mapping[str, str]) -> bool:
    return "anthropic-version" in headers


def model_info(entry: Json) -> Json:
    """An entry of OpenAI's list, with Anthropic's fields too."""
    return entry | {
        "type": "model",
        "display_name": entry["id"],
        "created_at": datetime.fromtimestamp(entry["created"], UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        "lifecycle": "active",
        "max_input_tokens": entry["context"],
        "max_tokens": entry["context"],
    }


def model_page(entries: Sequence[Json], query: Mapping[str, str]) -> Json:
    ids, page = [entry["id"] for entry in entries], Page.parse(dict(query))
    if page.before_id is not None:
        rest = entries[: ids.index(page.before_id) if page.before_id in ids else 0]
        shown = rest[-page.limit :]
    else:
        passed = ids.index(page.after_id) + 1 if page.after_id in ids else len(ids)
        rest = entries[0 if page.after_id is None else passed :]
        shown = rest[: page.limit]
    return {
        "data": list(map(model_info, shown)),
        "has_more": len(shown) < len(rest),
        "first_id": shown[0]["id"] if shown else None,
        "last_id": shown[-1]["id"] if shown else None,
    }
