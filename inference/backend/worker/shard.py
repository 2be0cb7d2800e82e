"""A loaded shard, as the engine and the stage loop call it."""

import gc
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import mlx.core as mx

from inference.backend.base.arrays import Arrays
from inference.backend.base.device import device_kind
from inference.backend.base.folders import as_load_failure
from inference.backend.drafts.loading import DraftRunner, load_draft_runner
from inference.backend.kv_cache.block_pool import BlockPool
from inference.backend.probe.capabilities import ModelCapabilities
from inference.backend.sampling.grammar import GrammarMatcher
from inference.backend.sampling.sampler import Sampler, step_input_tokens
from inference.backend.sampling.steps import StepSamples, sample_step
from inference.backend.split.forward import LayerRange, PausedForward, taps_in
from inference.backend.split.intermediates import InputPlaceholders, IntermediateTensors
from inference.backend.worker.model_runner import ModelRunner
from inference.core.adapters import AdapterHolder
from inference.core.failures import Failure, FailureKind, as_failure
from inference.core.footprint import Footprint, PrefillCosts
from inference.core.outputs import OutputToken
from inference.core.request import EncoderMemory, EngineRequest, PlacedMedia, Tokens
from inference.core.spec import Dtype, SpeculativeConfig
from inference.core.step import Block, Packet, Step, StepKind, pad_right
from inference.core.time_sharing import before_switch
from inference.prefix_cache.disk import LayerBlock
from inference.prefix_cache.offloader import WantedBlocks
from inference.processing.thinking_budget import ReasoningLimiter
from inference.processing.tokenizer import Tokenizer
from inference.spec_decode.proposers import DraftRequest

log = logging.getLogger(__name__)


@dataclass
class _StepState:
    """One step's progress on this stage."""

    step: Step
    error: str | None = None
    samplers: list[Sampler] = field(default_factory=list)
    # On the head: paused until the last stage's result returns.
    forward: PausedForward | None = None
    placeholders: InputPlaceholders | None = None  # The arrays that will hold that result.
    sampled: StepSamples | None = None
    is_launched: bool = False  # Whether the device has been given `sampled` to compute.

    def resume(self, placeholders: InputPlaceholders) -> StepSamples:
        """Builds the graph of the output head and of sampling, on the last stage's result."""
        assert self.forward is not None
        self.placeholders, logits = placeholders, self.forward.resume(placeholders.result)
        self.forward, self.sampled = None, sample_step(self.step, logits, self.samplers)
        return self.sampled

    def drop_forward(self) -> None:
        if self.forward is not None:
            self.forward.abandon()
            self.forward = None


class ModelShard:
    """One stage's layers of a model, with their caches, and on the head its samplers and drafter.

    It implements `inference.engine.stage.StageShard`, which documents the public methods. On the
    head a step goes through `begin`, round the ring, and then through `finish` and `read`. On every
    other stage it goes through `forward`.
    """

    def __init__(
        self,
        layer_range: LayerRange,
        capabilities: ModelCapabilities,
        block_pool: BlockPool,
        tokenizer: Callable[[], Tokenizer],
        footprint: Footprint | None,
    ) -> None:
        """`tokenizer` loads the model's tokenizer, for a grammar or a thinking budget."""
        self._tokenizer = cache(tokenizer)
        self.vocabulary, self.profile = capabilities.vocabulary, capabilities.profile
        # Only the head schedules, and the trials behind these take seconds.
        self.supports_batching = layer_range.is_head and capabilities.supports_batching
        self.supports_speculation = layer_range.is_head and capabilities.supports_speculation
        self.supports_batched_speculation = (
            self.supports_speculation and capabilities.supports_batched_speculation
        )
        self.prefill_costs = PrefillCosts.of(
            capabilities.profile,
            device_kind(),
            supports_batching=self.supports_batching and capabilities.supports_batched_prefill,
            offloads=bool(footprint and footprint.experts),
        )
        self._layer_range = layer_range
        self._draft_runner: DraftRunner | None = None
        self.draft_rows, self.draft_failure = 0, ""
        self.prefix_costs, self._block_pool = capabilities.prefix_costs, block_pool
        self._runner = ModelRunner(
            layer_range, block_pool, footprint, can_prebuild=capabilities.decodes_lazily
        )
        self._samplers: dict[int, Sampler] = {}
        self._in_flight: dict[int, _StepState] = {}  # On the head: steps not yet read, by id.
        # The layout of what the last stage returns for a decode step, by batch size.
        self._return_layouts: dict[int, bytes] = {}

    @property
    def sequences(self) -> int:
        return len(self._runner.caches)

    @property
    def adapters(self) -> AdapterHolder:
        return self._layer_range.adapters

    def forward(self, packet: Packet) -> Packet:
        step, state, hidden = packet.step, _StepState(packet.step, packet.error), b""
        self._apply_cache_operations(step)
        if step.rows and not state.error:
            with self._guard(state):
                hidden = self._runner.run_on_intermediates(
                    step, IntermediateTensors.from_bytes(packet.hidden)
                )
        return self._packet(state, hidden)

    def begin(self, step: Step, requests: Sequence[EngineRequest]) -> Packet:
        state, hidden = self._in_flight.setdefault(step.id, _StepState(step)), b""
        self._apply_cache_operations(step)
        if step.rows:
            with self._guard(state):
                hidden = self._run_first_layers(state, requests)
        if step.kind is StepKind.PREFILL:
            state.drop_forward()
        return self._packet(state, hidden)

    def finish(self, packet: Packet) -> None:
        step, state = packet.step, self._in_flight[packet.step.id]
        state.error = state.error or packet.error
        if packet.hidden and not state.error:
            with self._guard(state):
                intermediates = IntermediateTensors.from_bytes(packet.hidden)
                placeholders = state.placeholders or InputPlaceholders(intermediates.layout)
                placeholders.fill(intermediates)
                if step.kind is not StepKind.PREFILL:
                    # Logprobs can wait until the next step has left for the ring.
                    (state.sampled or state.resume(placeholders)).launch(with_logprobs=False)
                    state.is_launched = True
                self._pass_taps_to_drafter(step, taps_in(placeholders.side_inputs))
                if step.kind is StepKind.DECODE:
                    self._return_layouts[len(step.rows)] = intermediates.layout
        state.drop_forward()

    def read(self, step: Step) -> list[list[OutputToken]] | Failure:
        state = self._in_flight.pop(step.id)
        tokens: list[list[OutputToken]] = [[] for _ in step.rows]
        if state.sampled and not state.error:
            with self._guard(state):
                tokens = state.sampled.read_rows(state.samplers)
        if state.error:
            return Failure(FailureKind.INTERNAL, f"The model failed on this request: {state.error}")
        return tokens

    def prebuild_graphs(self) -> None:
        """Builds graphs while the stage waits for the ring.

        The head builds each pending decode step's output head and sampling, and on those tokens the
        next step's first layers. Other stages build their next decode steps.
        """
        runner = self._runner
        for state in self._in_flight.values():
            layout = self._return_layouts.get(len(state.step.rows))
            waiting = state.forward is not None and state.step.kind is StepKind.DECODE
            if waiting and layout and runner.can_prebuild:
                with self._guard(state):
                    placeholders = InputPlaceholders(layout)
                    runner.prebuild_on_tokens(
                        state.step, state.resume(placeholders).tokens[:, None]
                    )
                    if placeholders.was_read():
                        runner.can_prebuild = False
                        raise RuntimeError("prebuilding its graph failed and is now off; ask again")
        runner.prebuild_on_placeholders()

    def load_draft(self, folder: Path, dtype: Dtype | None, config: SpeculativeConfig) -> None:
        try:
            with as_load_failure("The model's draft"):
                self._draft_runner = runner = load_draft_runner(
                    folder, dtype, self._layer_range.model, self.vocabulary, config
                )
        except Failure as failure:
            if not (config.is_automatic and failure.kind is FailureKind.MODEL_UNUSABLE):
                raise
            log.warning("%s", failure)
            self.draft_failure = failure.message
            return
        self._runner.taps, self.draft_rows = runner.taps, runner.max_rows
        self._layer_range.prepare_taps(runner.taps)

    def drop_draft(self) -> None:
        # Steps go on carrying taps, since graphs that expect them may be prebuilt.
        self._draft_runner, self.draft_rows = None, 0
        gc.collect()
        mx.clear_cache()

    def draft(self, requests: Sequence[DraftRequest]) -> list[Tokens]:
        assert self._draft_runner
        with self._failing_launched_steps():
            drafted = self._draft_runner.draft(requests)
        return [tuple(min(token, self.vocabulary - 1) for token in row) for row in drafted]

    def attention(self, tokens: Tokens) -> list[float]:
        assert self._draft_runner
        with as_load_failure("The model's draft"), self._failing_launched_steps():
            return self._draft_runner.attention(tokens)

    def encoder_memory(self, media: Sequence[PlacedMedia]) -> EncoderMemory:
        return (
            self._layer_range.mm_inputs.encoder_memory(media)
            if self._layer_range.mm_inputs
            else EncoderMemory()
        )

    def storage_indices_of(self, block: Block) -> list[int]:
        return self._block_pool.copier.storage_indices_of(block)

    def hold(self, sequence: int, blocks: Mapping[str, dict[int, LayerBlock]]) -> None:
        self._block_pool.hold_fetched(sequence, blocks)

    def export(self, wanted: WantedBlocks) -> dict[tuple[str, int], LayerBlock]:
        with self._failing_launched_steps():
            return self._block_pool.export(wanted)

    def offload(self) -> Future[None] | None:
        if not self._block_pool.has_unwritten:
            return None
        with self._failing_launched_steps():
            return self._block_pool.offload(is_idle=not self.sequences)

    def close(self) -> None:
        for state in self._in_flight.values():
            state.drop_forward()
        self._runner.close()
        self._block_pool.close()
        del self._in_flight, self._samplers, self._runner, self._layer_range, self._draft_runner

    @contextmanager
    def _guard(self, state: _StepState) -> Iterator[None]:
        """Records any error in `state`, so that it fails the step's requests but not the stage."""
        try:
            with self._failing_launched_steps():
                yield
        except Exception as error:
            log.exception("A step failed")
            state.error = as_failure(error).message

    @contextmanager
    def _failing_launched_steps(self) -> Iterator[None]:
        """Makes an error of MLX's also fail each step that has been launched but not yet read.

        MLX reports an asynchronous error only once, and to any evaluation that follows it. The step
        that caused it would then read as if it had succeeded. So that no other model gets the
        error, the device finishes this one's work before another has the thread.
        """
        try:
            yield
        except RuntimeError as error:
            if str(error).startswith("["):  # MLX's, as in "[METAL] Command buffer execution...".
                self._fail_launched_steps(error)
            raise
        finally:
            before_switch(self._wait_for_device)

    def _wait_for_device(self) -> None:
        try:
            mx.synchronize()
        except RuntimeError as error:
            log.exception("A step failed")
            self._fail_launched_steps(error)

    def _fail_launched_steps(self, error: RuntimeError) -> None:
        for state in self._in_flight.values():
            if state.is_launched:
                state.error = state.error or as_failure(error).message

    def _apply_cache_operations(self, step: Step) -> None:
        """Applies the step's cache operations, then frees the sequences that it names."""
        for operation in step.operations:
            try:
                with self._failing_launched_steps():
                    self._runner.apply(operation)
            except Exception:  # The next step of the sequence that needed it will fail.
                log.exception("A cache operation failed")
        self._runner.free(step.free)
        for sequence in step.free:
            self._samplers.pop(sequence, None)
            if self._draft_runner:
                self._draft_runner.free(sequence)

    def _packet(self, state: _StepState, hidden: bytes) -> Packet:
        if state.error:  # A cache that is half updated must not reach the prefix cache.
            self._runner.free([row.sequence for row in state.step.rows])
        return Packet(state.step, hidden, state.error)

    def _run_first_layers(self, state: _StepState, requests: Sequence[EngineRequest]) -> bytes:
        """On the head: returns the bytes to send. A whole model samples at once and sends none."""
        step = state.step
        for row, request in zip(step.rows, requests, strict=True):
            if row.sequence not in self._samplers:
                self._runner.admit(row.sequence, request)
                self._samplers[row.sequence] = self._make_sampler(request)
            state.samplers.append(self._samplers[row.sequence])
        tokens = step_input_tokens(state.samplers, pad_right([row.tokens for row in step.rows]))
        if not self._layer_range.is_whole:
            state.forward, hidden = self._runner.run_on_tokens(step, tokens)
            return hidden
        logits, taps = self._runner.run_whole(step, tokens)
        if logits is not None:
            state.sampled = sample_step(step, logits, state.samplers)
            state.sampled.launch(with_logprobs=True)
            state.is_launched = True
        self._pass_taps_to_drafter(step, taps)
        return b""

    def _pass_taps_to_drafter(self, step: Step, taps: Arrays) -> None:
        if taps and self._draft_runner:
            live = {i: row for i, row in enumerate(step.rows) if row.sequence in self._samplers}
            self._draft_runner.observe(live, taps)

    def _make_sampler(self, request: EngineRequest) -> Sampler:
        size = self.vocabulary
        constraint = GrammarMatcher(request, size, self._tokenizer) if request.grammar else None
        limiter = ReasoningLimiter(request, self._tokenizer()) if request.thinking_budget else None
        return Sampler(request, size, constraint, limiter)
