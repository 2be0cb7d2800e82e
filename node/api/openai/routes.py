"""The handlers of OpenAI's routes that run a model: generation, embeddings, reranking and audio."""

import asyncio
from collections.abc import Iterable
from dataclasses import replace
from itertools import groupby

from aiohttp import web

from inference.backend.multimodal.audio_files import check_encodable, decode_sound, encode_sound
from inference.core.failures import Failure, FailureKind
from inference.core.jobs import (
    Embed,
    Job,
    JobResult,
    ProcessAudio,
    Rerank,
    Segment,
    Sound,
    Speak,
    Transcribe,
)
from inference.core.spec import ModelKind
from inference.processing.speech_chunks import duration, split_sound, split_text
from node.api.common.body import Json
from node.api.common.caller import tenant_of
from node.api.common.handler import RunJob, answer, job_runner, keep_loaded, read_with_images
from node.api.common.http import read_json
from node.api.common.uploads import collect, hold_input, read_form, take_turn
from node.api.openai.audio import CONTENT_TYPES, Processing, Speech, Transcription
from node.api.openai.chat import ChatCompletion
from node.api.openai.completions import TextCompletion
from node.api.openai.response_store import ClusterResponses, Lookup, node_of
from node.api.openai.responses import Responses
from node.api.openai.responses_body import References
from node.api.openai.retrieval import Embeddings, Reranking
from node.cluster.methods import single_reply
from node.serving.batches import in_batches

routes = web.RouteTableDef()

RESPONSES = web.AppKey("responses", ClusterResponses)

# The sample rate at which an upload is decoded, and its greatest length in seconds.
TRANSCRIPTION_LIMITS = 16_000, 2 * 3600
PROCESSING_LIMITS = 48_000, 20 * 60
SHORT_SOUND_SECONDS = 60  # A longer sound is a large input, however small its file.


@routes.post("/v1/chat/completions")
async def chat(request: web.Request) -> web.StreamResponse:
    """OpenAI's chat completions."""
    exchange = await asyncio.to_thread(ChatCompletion, await read_with_images(request))
    return await answer(request, exchange)


@routes.post("/v1/completions")
async def complete(request: web.Request) -> web.StreamResponse:
    """OpenAI's text completions."""
    exchange = await asyncio.to_thread(TextCompletion, await read_with_images(request))
    return await answer(request, exchange)


@routes.post("/v1/responses")
async def respond(request: web.Request) -> web.StreamResponse:
    """OpenAI's responses."""
    return await answer(request, await _read_responses_exchange(request))


async def _read_responses_exchange(request: web.Request) -> Responses:
    """Parse the body, with the stored items that it refers to, from whichever nodes hold them."""
    data, responses = await read_with_images(request), request.app[RESPONSES]
    references = await asyncio.to_thread(References.parse, data)
    history, referenced, tenant = list[str](), dict[str, str](), tenant_of(request)
    if previous := references.previous_response_id:
        history = await collect(
            request, responses.find(Lookup("conversation", (previous,), tenant))
        )
    for _, same_node in groupby(references.item_ids, node_of):
        lookup = Lookup("items", tuple(same_node), tenant)
        items = await collect(request, responses.find(lookup))
        referenced.update(zip(lookup.ids, items, strict=True))
    agent = " ".join(request.headers.get(name, "") for name in ("User-Agent", "Originator"))
    return await asyncio.to_thread(
        Responses, data, responses.store, agent, history, referenced, tenant
    )


@routes.get("/v1/responses/{id}")
async def show_response(request: web.Request) -> web.Response:
    """A response that any node has stored."""
    lookup = Lookup("get", (request.match_info["id"],), tenant_of(request))
    return web.json_response(text=await single_reply(request.app[RESPONSES].find(lookup)))


@routes.delete("/v1/responses/{id}")
async def delete_response(request: web.Request) -> web.Response:
    """Forget a stored response."""
    name = request.match_info["id"]
    await single_reply(request.app[RESPONSES].find(Lookup("delete", (name,), tenant_of(request))))
    return web.json_response({"id": name, "object": "response", "deleted": True})


@routes.post("/v1/embeddings")
async def embeddings(request: web.Request) -> web.Response:
    """OpenAI's embeddings."""
    return await embed(request, await asyncio.to_thread(Embeddings.parse, await read_json(request)))


async def embed(
    request: web.Request, body: Embeddings, keep_seconds: float | None = None
) -> web.Response:
    """Embed the body's inputs. `keep_seconds` sets how long the model then stays loaded."""
    hold_input(request)
    model, run_job = await job_runner(request, body.model, ModelKind.EMBEDDING)
    result = await in_batches(
        body.input, lambda batch: run_job(Embed(batch, body.dimensions)), truncate=body.truncate
    )
    await keep_loaded(request, model, keep_seconds)
    return await _retrieval_response(body, model, result)


@routes.post("/v1/rerank")
@routes.post("/v2/rerank")
async def rerank(request: web.Request) -> web.Response:
    """Rank documents by their relevance to a query, in Cohere's and Jina's format."""
    body = await asyncio.to_thread(Reranking.parse, await read_json(request))
    hold_input(request)
    model, run_job = await job_runner(request, body.model, ModelKind.RERANK)
    result = await in_batches(
        body.documents,
        lambda batch: run_job(Rerank(body.query, batch, body.instruction)),
        truncate=True,
        shared=body.query + (body.instruction or ""),
    )
    return await _retrieval_response(body, model, result)


async def _retrieval_response(
    body: Embeddings | Reranking, model: str, result: JobResult
) -> web.Response:
    return await asyncio.to_thread(lambda: web.json_response(body.answer(model, result)))


@routes.post("/v1/audio/transcriptions")
async def transcribe(request: web.Request) -> web.Response:
    """Speech to text, in the language that is spoken."""
    fields, file = await _read_form(request)
    return await _transcribe(request, Transcription.parse(fields), file, translate=False)


@routes.post("/v1/audio/translations")
async def translate(request: web.Request) -> web.Response:
    """Speech to text, translated into English."""
    fields, file = await _read_form(request)
    return await _transcribe(request, Transcription.parse(fields), file, translate=True)


async def _transcribe(
    request: web.Request, body: Transcription, file: bytes, *, translate: bool
) -> web.Response:
    """Run one job for each chunk. The first chunk with speech sets the language, if none is set."""
    _, run_job = await job_runner(request, body.model, ModelKind.TRANSCRIPTION)
    sound = await _decode(request, file, *TRANSCRIPTION_LIMITS)
    segments, language, offset = list[Segment](), body.language, 0.0
    for chunk in split_sound(sound):
        result = await run_job(
            Transcribe(chunk, translate, language, body.prompt, body.temperature)
        )
        segments += [
            replace(s, start=offset + s.start, end=offset + s.end) for s in result.segments
        ]
        language = language or (result.language if result.segments else None)
        offset += duration(chunk)
    text, content_type = body.answer(segments, language, offset)
    return web.Response(text=text, content_type=content_type)


@routes.post("/v1/audio/speech")
async def speak(request: web.Request) -> web.Response:
    """Text to speech."""
    body = Speech.parse(await read_json(request))
    _, run_job = await job_runner(request, body.model, ModelKind.SPEECH)
    chunks = split_text(body.input)
    jobs = (Speak(text, body.voice, body.speed, body.instructions) for text in chunks)
    return await _audio_response(run_job, jobs, body.response_format)


@routes.post("/v1/audio/process")
async def process(request: web.Request) -> web.Response:
    """Speech to speech, such as removing noise."""
    fields, file = await _read_form(request)
    body = Processing.parse(fields)
    _, run_job = await job_runner(request, body.model, ModelKind.AUDIO)
    sound = await _decode(request, file, *PROCESSING_LIMITS)
    return await _audio_response(
        run_job, map(ProcessAudio, split_sound(sound)), body.response_format
    )


async def _audio_response(run_job: RunJob, jobs: Iterable[Job], file_format: str) -> web.Response:
    """Run `jobs` in turn, and answer with their audio joined into one file."""
    check_encodable(file_format)
    parts = [part for job in jobs if (part := (await run_job(job)).sound)]
    sound = Sound(b"".join(part.samples for part in parts), parts[0].rate)
    body = await asyncio.to_thread(encode_sound, sound, file_format)
    return web.Response(
        body=body, content_type=CONTENT_TYPES.get(file_format, f"audio/{file_format}")
    )


async def _decode(request: web.Request, file: bytes, rate: int, max_seconds: int) -> Sound:
    """Decode an upload. A long one takes a turn for that, and its samples count as held input."""
    try:
        return await asyncio.to_thread(decode_sound, file, rate, SHORT_SOUND_SECONDS)
    except Failure as failure:
        if failure.kind is not FailureKind.TOO_LARGE:
            raise
    await take_turn(request)
    sound = await asyncio.to_thread(decode_sound, file, rate, max_seconds)
    hold_input(request, len(sound.samples))
    return sound


async def _read_form(request: web.Request) -> tuple[Json, bytes]:
    """The text fields of a multipart form that are not empty, and the bytes of its `file`."""
    form = await read_form(request)
    if not isinstance(file := form.get("file"), web.FileField):
        message = "file: send the audio as a file in multipart/form-data, as `curl -F file=@a.mp3`."
        raise Failure(FailureKind.INVALID, message, "file")
    with file.file:
        content = await asyncio.to_thread(file.file.read)
    hold_input(request)
    return {name: value for name, value in form.items() if value and type(value) is str}, content
