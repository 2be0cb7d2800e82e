"""Which of a step's logits are sampled from, and which of the tokens are each row's."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice

import mlx.core as mx

from inference.backend.sampling.sampler import Sampler, SamplerOutput, sample, verify
from inference.core.outputs import OutputToken
from inference.core.step import Row, Step, StepKind


@dataclass(frozen=True)
class StepSamples:
    """A step's tokens, row after row, and how many of them each row has."""

    output: SamplerOutput
    counts: Sequence[int]
    follows_grammars: bool = True  # A scored prompt does not.

    @property
    def tokens(self) -> mx.array:
        return self.output.tokens

    def launch(self, *, with_logprobs: bool) -> None:
        self.output.launch(with_logprobs=with_logprobs)

    def read_rows(self, samplers: Sequence[Sampler]) -> list[list[OutputToken]]:
        """Waits for each row's tokens. A row's last one has any error of its grammar."""
        pairs = list(zip(samplers, self.counts, strict=True))
        tops = [sampler.request.alternatives for sampler, count in pairs for _ in range(count)]
        tokens = iter(self.output.read(tops))
        rows = [list(islice(tokens, count)) for count in self.counts]
        for row, sampler in zip(rows, samplers, strict=True):
            matcher = sampler.grammar_matcher
            if row and matcher and matcher.error and self.follows_grammars:
                row[-1] = replace(row[-1], error=matcher.error)
        return rows


def sample_step(step: Step, logits: mx.array, samplers: Sequence[Sampler]) -> StepSamples:
    """Chooses a step's tokens, lazily, from logits `[batch, tokens, vocabulary]`.

    A scoring step takes the request's own next tokens, a verify step each row's accepted draft
    tokens and one more, and a decode step one token for each row.
    """
    if step.kind is StepKind.SCORE:
        (row,), request = step.rows, samplers[0].request
        following = (request.prompt + request.reply)[row.start + 1 :][: len(row.tokens)]
        logits, tokens = logits[0].astype(mx.float32), mx.array(following)
        counts = [len(following)]
    elif step.kind is StepKind.VERIFY:
        logits, tokens, counts = _verify_rows(step.rows, logits, samplers)
    else:
        logits, counts = logits[:, -1].astype(mx.float32), [1] * len(samplers)
        tokens = sample(logits, samplers, [row.start + 1 for row in step.rows])
    alternatives = max(sampler.request.alternatives for sampler in samplers)
    output = SamplerOutput.of(logits, tokens, alternatives)
    return StepSamples(output, counts, follows_grammars=step.kind is not StepKind.SCORE)


def _verify_rows(
    rows: Sequence[Row], logits: mx.array, samplers: Sequence[Sampler]
) -> tuple[mx.array, mx.array, list[int]]:
    """The logits [n, vocabulary] that were sampled from, their tokens, and each row's count."""
    width = logits.shape[1]
    # In each row, the tokens whose successors are unknown. One that is catching up may have none.
    spans = [range(max(0, row.num_committed - 1 - row.start), width) for row in rows]
    if not any(sampler.adjusts for sampler in samplers):
        at = [(index, column) for index, span in enumerate(spans) for column in span]
        logits = logits.flatten(0, 1)
        if len(at) < len(logits):
            logits = logits[mx.array([index * width + column for index, column in at])]
        logits = logits.astype(mx.float32)
        positions = [rows[index].start + column + 1 for index, column in at]
        tokens = sample(logits, [samplers[index] for index, _ in at], positions)
        return logits, tokens, list(map(len, spans))
    used, sampled, counts = [], [], [0] * len(rows)
    for index, (row, span) in enumerate(zip(rows, spans, strict=True)):
        if span:
            own, first = logits[index, span.start :].astype(mx.float32), span.start + 1
            sampled.append(verify(own, samplers[index], row.start + first, row.tokens[first:]))
            counts[index] = sampled[-1].size
            used.append(own[: counts[index]])
    return mx.concatenate(used), mx.concatenate(sampled), counts
