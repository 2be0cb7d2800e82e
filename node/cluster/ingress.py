"""The one generation path: a Request in, events out, whichever nodes do the work."""

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing

from inference.events import Event, Usage
from inference.failure import Failure, Kind, as_failure
from inference.request import Request
from inference.spec import PipelineSpec
from inference.tasks import Mailbox
from inference.text.transcript import Transcript
from node.cluster import messages
from node.cluster.library import Library
from node.cluster.messages import Generate
from node.cluster.naming import Naming
from node.cluster.placer import ATTEMPTS, RETRY_SECONDS, Placer
from node.cluster.rpc import Rpc


class Reply:
    """A request that has passed every check, and whose model is ready."""

    def __init__(
        self, spec: PipelineSpec, transcripts: list[Transcript], prompt_tokens: int, by: "Ingress"
    ) -> None:
        self.model = spec.model
        self._spec, self._transcripts, self._prompt_tokens = spec, transcripts, prompt_tokens
        self._ingress = by
        self._started = time.perf_counter()
        self._first_token_at: float | None = None

    async def ready(self) -> None:
        """Wait until the model is placed."""

    async def events(self) -> AsyncGenerator[Event]:
        """Closing the iterator cancels the request on every node."""
        outbox = Mailbox[Event | None]()
        tasks = [asyncio.create_task(self._relay(each, outbox)) for each in self._transcripts]
        try:
            running = len(tasks)
            while running:
                for event in await outbox.take_all():
                    if event:
                        yield event
                    else:
                        running -= 1
        finally:
            for task in tasks:
                task.cancel()
        yield self._usage()

    async def _relay(self, transcript: Transcript, outbox: Mailbox[Event | None]) -> None:
        try:
            await self._complete(transcript, outbox)
            outbox.put(None)
        except Exception as error:  # noqa: BLE001 (raised again in `events`)
            outbox.close(as_failure(error))

    async def _complete(self, transcript: Transcript, outbox: Mailbox[Event | None]) -> None:
        spec, attempt = self._spec, 1
        while True:
            try:
                return await self._follow(spec, transcript, outbox)
            except Failure as failure:
                # Our view may have been out of date, so a reply that has not begun tries again.
                if failure.kind is not Kind.LOST or transcript.reply or attempt == ATTEMPTS:
                    raise
            await asyncio.sleep(RETRY_SECONDS * attempt)
            spec, attempt = await self._ingress.placer.pipeline(self.model), attempt + 1

    async def _follow(
        self, spec: PipelineSpec, transcript: Transcript, outbox: Mailbox[Event | None]
    ) -> None:
        ask = Generate(spec.id, transcript.journal())
        async with aclosing(self._ingress.rpc.stream(spec.head, messages.GENERATE, ask)) as stream:
            async for progress in stream:
                if progress.tokens and not self._first_token_at:
                    self._first_token_at = time.perf_counter()
                for event in transcript.feed(progress):
                    outbox.put(event)
                if transcript.finished:
                    return

    def _usage(self) -> Usage:
        now = time.perf_counter()
        first = self._first_token_at or now
        tokens = sum(len(transcript.reply) for transcript in self._transcripts)
        rate = (tokens - 1) / (now - first) if tokens > 1 else 0.0
        return Usage(self._prompt_tokens, tokens, first - self._started, now - first, rate)


class Ingress:
    def __init__(self, rpc: Rpc, library: Library, naming: Naming, placer: Placer) -> None:
        self._naming = naming
        self.rpc, self.placer, self._library = rpc, placer, library

    async def open(self, request: Request) -> Reply:
        """Raises what can be known before the first token; bad input before any loading."""
        model = self._naming.resolve(request.model)
        text = await self._library.text(model)
        seed = secrets.randbits(63) if request.seed is None else request.seed % 2**64
        journals = await asyncio.to_thread(text.journals, request, seed)
        transcripts = [
            Transcript(index, journal, request, text.tokenizer)
            for index, journal in enumerate(journals)
        ]
        prompt_tokens = sum(len(journal.prompt) for journal in journals if journal.choice == 0)
        return Reply(await self.placer.pipeline(model), transcripts, prompt_tokens, self)
