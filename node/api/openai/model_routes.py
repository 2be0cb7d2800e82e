"""The handlers that describe a model or use its tokenizer. None of them loads weights."""

import asyncio
from contextlib import suppress

from aiohttp import web
from pydantic import AliasChoices, Field, StrictInt

from inference.core.failures import Failure, FailureKind
from inference.processing.input_processor import MAX_TOKENIZED
from node.api.anthropic.models import is_anthropic_client, model_info, model_page
from node.api.common.body import Body, Json
from node.api.common.caller import tenant_of
from node.api.common.fields import MAX_MESSAGES
from node.api.common.http import SERVICES, model_for, read_json
from node.api.openai.chat import ChatMessage, TemplateBody
from node.cluster.messages import Phase, PipelineStatus
from node.models.states import NodeDisks
from node.models.suggestions import suggestions
from node.placement.listing import PlacementPreview, progress_of
from node.serving.services import Services

routes = web.RouteTableDef()


class TokenizeBody(TemplateBody):
    """A prompt, or messages to put through the chat template. Give exactly one of the two."""

    model: str | None = None
    prompt: str | None = Field(None, validation_alias=AliasChoices("prompt", "content", "text"))
    messages: list[ChatMessage] | None = Field(None, min_length=1, max_length=MAX_MESSAGES)
    add_special_tokens: bool = True


class DetokenizeBody(Body):
    """Token ids to turn back into text."""

    model: str | None = None
    tokens: list[StrictInt]


async def describe_models(services: Services) -> list[Json]:
    """Every model in the cluster, then the aliases and profiles that stand for one."""
    await services.registry.rescan()
    view = services.view
    downloading = {t.model for node in view.nodes.values() for t in node.inventory.transfers}
    models = sorted(
        {*services.registry.ids(), *downloading, *(p.spec.model for p in view.placements())}
    )
    previews = await services.listing.previews(models)
    placed = view.one_placement_each()
    disks = NodeDisks(view.nodes.values())
    entries: dict[str, Json] = {
        m: _describe_model(services, m, previews[m], placed.get(previews[m].base or m))
        | {"copies": disks.copies(m)}
        for m in models
    }
    other_names = [alias for alias in services.settings.all.aliases if "*" not in alias]
    other_names += [
        f"{m}:{profile}" for m in models for profile in services.settings.of(m).profiles
    ]
    aliases = []
    for name in sorted(set(other_names) - set(models)):
        with suppress(Failure):  # A name that does not resolve is left out.
            if (model := services.resolver.resolve(name)) in entries:
                aliases.append(entries[model] | {"id": name, "alias_of": model})
    listed = [*entries.values(), *aliases]
    for entry in listed:
        limits = (entry["context"], services.resolver.defaults(entry["id"]).context)
        entry["context"] = min(filter(None, limits), default=None)
        entry["max_model_len"] = entry["context"]  # vLLM's name for it.
    return listed


def modified_time(services: Services, model: str) -> float:
    """When the model's files were last changed, in Unix time. 0 while no node has any."""
    return max((copy.modified for _, copy in services.registry.copies(model)), default=0.0)


def _describe_model(
    services: Services, model: str, preview: PlacementPreview, placement: PipelineStatus | None
) -> Json:
    view, facts = services.view, preview.facts
    transfers = [t for n in view.nodes.values() for t in n.inventory.transfers if t.model == model]
    waits = [transfer.seconds_left for transfer in transfers]
    state = "downloading" if transfers else "broken" if preview.error else "unloaded"
    nodes = list(preview.nodes or ())
    if placement:
        replicas = view.replicas(model) or [placement]
        state, nodes = placement.phase, [node for each in replicas for node in each.spec.nodes]
        if placement.phase is Phase.READY and services.registry.is_outdated(placement.spec):
            state = "outdated"  # The other fields describe the new files.
        if placement.phase is Phase.LOADING:
            waits.append(progress_of(placement, view.nodes.values()).seconds_left)
    is_pending = state in ("downloading", "loading")
    return {
        "id": model,
        "object": "model",
        "created": int(modified_time(services, model)),
        "owned_by": "ringlet",
        "kind": facts and facts.kind,
        "parent": facts and facts.base,  # vLLM's name for an adapter's base.
        "chat": False if preview.error else facts and facts.chat,
        "size": facts and facts.size,
        "context": preview.context,
        "state": state,
        "seconds_left": max((w for w in waits if w is not None and is_pending), default=None),
        "pinned": services.settings.of(model).pin,
        "fits": bool(nodes) if placement or preview.nodes is not None else None,
        "nodes": [view.name_of(node) for node in nodes],
    } | ({"error": preview.error} if preview.error else {})


@routes.get("/v1/models")
async def list_models(request: web.Request) -> web.Response:
    """Every model and alias, with its state, fit and files. With none usable, also suggestions."""
    services = request.app[SERVICES]
    body: Json = {"object": "list", "data": await describe_models(services)}
    disks, pinned = NodeDisks(services.view.nodes.values()), services.settings.pinned()
    unlisted = {*disks.models, *pinned} - {entry["id"] for entry in body["data"]}
    body["unlisted"] = [
        {"id": model, "pinned": model in pinned, "copies": disks.copies(model)}
        for model in sorted(unlisted)
    ]
    body |= {"stores": disks.stores(), "skipped": disks.skipped()}
    if is_anthropic_client(request.headers):
        body |= model_page(body["data"], request.query)
    elif all(entry["state"] == "broken" for entry in body["data"]):
        nodes = services.view.nodes.values()
        gpus = [node for node in nodes if node.device.kind != "cpu"]
        budget = sum(node.budget for node in gpus or nodes)
        body["suggestions"] = [vars(each) for each in suggestions(budget, bool(gpus))]
    return web.json_response(body)


@routes.get("/v1/models/{model:.+}")
async def show_model(request: web.Request) -> web.Response:
    """One entry of /v1/models."""
    services, name = request.app[SERVICES], request.match_info["model"]
    entries = {entry["id"]: entry for entry in await describe_models(services)}
    if not (entry := entries.get(name) or entries.get(services.resolver.resolve(name))):
        raise services.registry.not_found(name)
    return web.json_response(model_info(entry) if is_anthropic_client(request.headers) else entry)


@routes.post("/tokenize")
async def tokenize(request: web.Request) -> web.Response:
    """The token ids of a prompt or a chat."""
    body, resolver = TokenizeBody.parse(await read_json(request)), request.app[SERVICES].resolver
    if (body.prompt is None) == (body.messages is None):
        raise Failure(FailureKind.INVALID, "prompt: give either it or messages.", "prompt")
    await model_for(request, body.model)
    processor = await resolver.input_processor(body.model)
    prompt = body.chat(body.messages) if body.messages else body.prompt or ""
    arguments = resolver.defaults(body.model).template_arguments
    tokens = await asyncio.to_thread(
        processor.encode,
        prompt,
        arguments | body.template_arguments,
        add_special_tokens=body.add_special_tokens,
        tenant=tenant_of(request),
    )
    if len(tokens) > MAX_TOKENIZED:  # `encode` refuses only what is far over, by an estimate.
        message = f"That is {len(tokens)} tokens. Send {MAX_TOKENIZED} at most."
        raise Failure(FailureKind.TOO_LARGE, message, "messages" if body.messages else "prompt")
    return web.json_response(
        {"tokens": tokens, "count": len(tokens), "max_model_len": processor.card.context}
    )


@routes.post("/detokenize")
async def detokenize(request: web.Request) -> web.Response:
    """The text of token ids."""
    body = DetokenizeBody.parse(await read_json(request))
    await model_for(request, body.model)
    processor = await request.app[SERVICES].resolver.input_processor(body.model)
    processor.check_ids(body.tokens, "tokens")
    decoded = await asyncio.to_thread(processor.tokenizer.decode, body.tokens)
    # vLLM's clients read the first, llama.cpp's the second.
    return web.json_response({"prompt": decoded, "content": decoded})
