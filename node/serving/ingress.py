"""The one generation path: a Request in, events out, whichever nodes do the work."""

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import partial

from inference.core.concurrency import FairSemaphore, Mailbox
from inference.core.failures import Failure, FailureKind, as_failure, too_long
from inference.core.jobs import Job, JobResult
from inference.core.outputs import Event, Usage
from inference.core.request import Request
from inference.core.spec import PipelineSpec, wrong_model_kind
from inference.processing.diffusion import for_diffusion
from inference.processing.input_processor import InputProcessor
from inference.processing.output_processor import OutputProcessor
from inference.scheduler.scheduler import MAX_RUNNING
from node.cluster import messages
from node.cluster.inventory import ModelRevision
from node.cluster.messages import Generate, RunJob
from node.cluster.requests import RequestState, RequestStatus
from node.memory.pool import MemoryPool
from node.models.registry import ModelRegistry
from node.models.resolver import ModelResolver
from node.placement.placer import Placer
from node.serving.failover import Failover
from node.serving.relay import OpenReply, Relay
from node.serving.tracking import RequestTracker, TrackedRequest

MAX_SEQUENCES_PER_REQUEST = MAX_RUNNING // 2  # Running at once, so that other requests get in.
MAX_TOKENIZING = 3  # For each tenant. That leaves threads for others, and one beside large bodies.


@dataclass(frozen=True)
class TokenizedRequest:
    """A request as one revision of its model reads it."""

    fingerprint: str
    processors: list[OutputProcessor]  # One for each sequence.
    prompt_lengths: list[int]  # One for each prompt.


class Reply:
    """The generation for one validated request: a sequence for each choice of each prompt.

    Each sequence has an OutputProcessor, which holds its tokens so far. A replay starts from those.
    """

    def __init__(
        self,
        model: str,
        request: Request,
        tokenized: TokenizedRequest,
        ttl: float | None,
        client: str,
        ingress: "Ingress",
    ) -> None:
        """`model` is the id whose weights are loaded. Clients are told that of any adapter."""
        self.model, self._base = request.adapter.model if request.adapter else model, model
        self._request, self._tokenized = request, tokenized
        self._ttl, self._client, self._ingress = ttl, client, ingress
        self._tracked: TrackedRequest | None = None
        self._started: float | None = None
        self._first_token_at: float | None = None
        self._cached: dict[OutputProcessor, int] = {}
        self._running = asyncio.Semaphore(MAX_SEQUENCES_PER_REQUEST)

    @property
    def prompt_tokens(self) -> int:
        return sum(self._tokenized.prompt_lengths)

    @property
    def _processors(self) -> list[OutputProcessor]:
        return self._tokenized.processors

    async def ready(self) -> None:
        """Wait until the model is placed on a pipeline with room for the longest prompt.

        If that pipeline has other files than the tokenizer came from, tokenize again with its own.
        """
        if self._started is None:
            ingress = self._ingress
            place = partial(ingress.placer.pipeline, self._base)
            with ingress.failover.counted():
                spec = await place(prompt=max(self._tokenized.prompt_lengths))
                if not ingress.failover.router.has_files(spec, self._tokenized.fingerprint):
                    self._tokenized = await ingress.tokenize_for(spec, self._request)
                    spec = await place(prompt=max(self._tokenized.prompt_lengths))
            if ingress.pool.is_too_small(spec, longest := max(self._tokenized.prompt_lengths)):
                raise too_long(longest, ingress.pool.longest_possible_context(spec))
            self._started = time.perf_counter()

    async def events(self) -> AsyncGenerator[Event]:
        """Yield all sequences' events, then the Usage. Closing this cancels on every node.

        If the model's files are replaced before the first token, it starts again on the new ones.
        """
        tenant = self._request.tenant
        with self._ingress.requests.track(self.model, self._client, tenant) as tracked:
            self._tracked, tracked.prompt_tokens = tracked, self.prompt_tokens
            may_restart, running = True, len(self._processors)
            while running:
                async with tracked.cancellable():
                    await self.ready()
                outbox = Mailbox[Event | None]()
                runs = (self._run_sequence(each, outbox, tracked) for each in self._processors)
                tasks = list(map(asyncio.create_task, runs))
                try:
                    while running:
                        for event in await outbox.take_all():
                            may_restart = False
                            if event:
                                yield event
                            else:
                                running -= 1
                except Failure as failure:
                    is_unused = may_restart and not any(each.reply for each in self._processors)
                    if not (failure.kind is FailureKind.MODEL_CHANGED and is_unused):
                        raise
                    may_restart, self._started = False, None
                finally:
                    for task in tasks:
                        task.cancel()
        yield self.usage()

    def status(self) -> RequestStatus | None:
        return self._tracked.status() if self._tracked else None

    async def _run_sequence(
        self, processor: OutputProcessor, outbox: Mailbox[Event | None], tracked: TrackedRequest
    ) -> None:
        """Put one sequence's events in `outbox`, and then None."""
        try:
            attempt = partial(self._stream_from, processor, outbox, tracked)
            prompt, run = len(processor.engine_request().prompt), self._ingress.failover.run
            async with tracked.cancellable(), self._running:
                await run(
                    self._base,
                    attempt,
                    lambda: prompt + len(processor.reply),
                    self._tokenized.fingerprint,
                    processor.engine_request,
                )
            outbox.put(None)
        except Exception as error:  # noqa: BLE001 (raised again in `events`)
            outbox.close(as_failure(error))

    async def _stream_from(
        self,
        processor: OutputProcessor,
        outbox: Mailbox[Event | None],
        tracked: TrackedRequest,
        spec: PipelineSpec,
    ) -> None:
        """One attempt: continue the sequence on the pipeline `spec`."""
        request = replace(processor.engine_request(), reports_progress=True)
        call = Generate(spec.id, request, self._ttl, self._ingress.pool.view.own.id)
        outputs = self._ingress.rpc.stream(spec.head, messages.GENERATE, call)
        async with aclosing(outputs), tracked.attempt() as sequence:
            async for output in outputs:
                if output.tokens and not self._first_token_at:
                    self._first_token_at = time.perf_counter()
                # Keep the first count: a replay's includes the reply so far.
                if output.tokens and processor not in self._cached:
                    self._cached[processor] = output.cached
                    tracked.cached_tokens = self._cached_tokens()
                before = len(processor.reply)
                for event in processor.feed(output):
                    outbox.put(event)
                tracked.completion_tokens += len(processor.reply) - before
                tracked.observe(sequence, output)
                if processor.finished:
                    return

    def usage(self) -> Usage:
        """The token counts and timings so far."""
        now = time.perf_counter()
        first = self._first_token_at or now
        tokens = sum(len(processor.reply) for processor in self._processors)
        rate = (tokens - 1) / (now - first) if tokens > 1 else 0.0
        wait, cached = first - (self._started or now), self._cached_tokens()
        return Usage(self.prompt_tokens, tokens, wait, now - first, rate, cached)

    def _cached_tokens(self) -> int:
        """Prompt tokens from the prefix cache, not counting hits on this request's own choices."""
        cached = [self._cached.get(processor, 0) for processor in self._processors]
        choices = len(cached) // len(self._tokenized.prompt_lengths)
        return sum(min(cached[at : at + choices]) for at in range(0, len(cached), choices))


class Ingress:
    """Where every API dialect hands over a request, for a model on any node."""

    def __init__(
        self, pool: MemoryPool, registry: ModelRegistry, resolver: ModelResolver, placer: Placer
    ) -> None:
        self.pool, self.rpc, self.placer = pool, pool.rpc, placer
        self.failover = Failover(pool, placer)
        self.requests = RequestTracker(pool.view, pool.rpc)
        self._registry, self._resolver = registry, resolver
        self._tokenizing = FairSemaphore(each=MAX_TOKENIZING)
        self._relay = Relay(pool.view, pool.rpc, self._open_here, self.failover.counted)

    async def open(self, request: Request, client: str = "this node") -> OpenReply:
        """Validate and tokenize a request. Bad input is refused before any weights are loaded.

        If this node's disk cannot hold the model's tokenizer, another node does the work.
        `client` is how the list of requests names the sender.
        """
        try:
            return await self._open_here(request, client)
        except Failure as failure:
            if failure.kind.is_disk_fault and (relayed := await self._relay.open(request)):
                return relayed
            raise

    async def _open_here(self, request: Request, client: str) -> Reply:
        name, request = request.model, self._resolver.apply(request)
        target = await self._resolver.target(name)
        model, adapter = target.model, await self._resolver.adapter_of(target)
        if adapter:  # Its base's defaults apply to whatever is still unset.
            request = self._resolver.apply(replace(request, model=model, adapter=adapter))
        if not (kind := await self._registry.kind(model)).generates:
            raise wrong_model_kind(model, kind)
        fingerprint, input_processor = await self._registry.current_input_processor(model)
        if not kind.is_autoregressive:
            config = (await self._registry.summary(model)).config
            request = for_diffusion(request, input_processor.card, config)
        tokenized = await self._tokenize(model, request, fingerprint, input_processor)
        ttl = self._resolver.defaults(name).ttl
        profile_ttl = None if ttl == self._resolver.defaults(model).ttl else ttl
        return Reply(model, request, tokenized, profile_ttl, client, self)

    async def tokenize_for(self, spec: PipelineSpec, request: Request) -> TokenizedRequest:
        """Tokenize a request with the files that the pipeline `spec` has loaded."""
        revision = ModelRevision(spec.model, spec.fingerprint)
        input_processor = await self._registry.input_processor_of(revision)
        return await self._tokenize(spec.model, request, spec.fingerprint, input_processor)

    async def _tokenize(
        self, model: str, request: Request, fingerprint: str, input_processor: InputProcessor
    ) -> TokenizedRequest:
        seed = secrets.randbits(63) if request.seed is None else request.seed % 2**64
        input_processor = await self._registry.adapters.input_processor(
            request.adapter, ModelRevision(model, fingerprint), input_processor
        )
        uses_sparse_prefill = self._resolver.uses_sparse_prefill(model)
        async with self._tokenizing.turn(request.tenant):
            engine_requests = await asyncio.to_thread(
                input_processor.engine_requests,
                request,
                seed,
                uses_sparse_prefill=uses_sparse_prefill,
            )
        processors = [
            OutputProcessor(index, engine_request, request, input_processor.tokenizer)
            for index, engine_request in enumerate(engine_requests)
        ]
        prompt_lengths = [len(each.prompt) for each in engine_requests if each.choice == 0]
        return TokenizedRequest(fingerprint, processors, prompt_lengths)

    async def run_job(self, model: str, tracked: TrackedRequest, job: Job) -> JobResult:
        """Run one of the jobs of the request `tracked`, on a model that does not generate."""

        async def attempt(spec: PipelineSpec) -> JobResult:
            call = RunJob(spec.id, job, self.pool.view.own.id, tracked.tenant)
            async with tracked.attempt(RequestState.RUNNING):
                return await self.rpc.call(spec.head, messages.RUN_JOB, call)

        async with tracked.cancellable():
            result = await self.failover.run(model, attempt)
        tracked.prompt_tokens += result.tokens
        return result
