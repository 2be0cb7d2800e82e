"""Samples tokens from logits, on the device.

The random key depends only on (seed, choice, position), and every rule applies row by row, so
neither replay nor the rest of the batch changes a reply. mlx-lm's samplers are not used: they
compile anew for each parameter value, whereas here the parameters are arrays.
"""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np

from inference.backend.base.arrays import as_numpy
from inference.backend.sampling.grammar import GrammarMatcher
from inference.core.outputs import OutputToken
from inference.core.request import EngineRequest, SamplingParams
from inference.processing.thinking_budget import ReasoningLimiter

MIN_TEMPERATURE = 1e-5  # Below this a temperature is greedy; dividing by it could overflow.


class Sampler:
    """One sequence's sampling state. It stays on the device.

    Only a grammar and a thinking budget read each token back.
    """

    def __init__(
        self,
        request: EngineRequest,
        vocabulary: int,
        constraint: GrammarMatcher | None = None,
        limiter: ReasoningLimiter | None = None,
    ) -> None:
        self.grammar_matcher, self._limiter = constraint, limiter
        self.request, params = request, request.sampling
        self.last: tuple[mx.array, int] | None = None  # The last step's tokens, and this one's row.
        self._bias: mx.array | None = None  # [vocabulary]
        self._counts: mx.array | None = None  # [vocabulary]: each token's uses in the reply.
        if params.logit_bias:
            bias = np.zeros(vocabulary, np.float32)
            bias[list(params.logit_bias)] = list(params.logit_bias.values())
            self._bias = mx.array(bias)
        repeats = params.repetition_penalty != 1
        if repeats or params.presence_penalty or params.frequency_penalty:
            self._counts = _token_counts(request.reply, vocabulary)
            self._in_prompt = _token_counts(request.prompt, vocabulary) > 0
        self._recent: mx.array | None = None  # The tokens in the repetition penalty's window.
        if repeats and params.repetition_window >= 0:
            known = request.prompt + request.reply
            self._recent = mx.array(
                known[max(0, len(known) - params.repetition_window) :], mx.int32
            )
        self._tokens_before_end = request.min_tokens - len(request.reply)

    @property
    def adjusts(self) -> bool:
        """Whether a logit bias, a penalty or a mask applies, so that `adjust` must run."""
        rules = (self._bias, self._counts, self.grammar_matcher, self._limiter)
        return self._tokens_before_end > 0 or any(rule is not None for rule in rules)

    def adjust(self, logits: mx.array) -> mx.array:
        """Applies the penalties, the token mask and the logit bias to `logits` [vocabulary].

        The repetition penalty counts the prompt too, as in transformers. The presence and frequency
        penalties count only the reply, as at OpenAI.
        """
        params = self.request.sampling
        if self._counts is not None:
            in_reply, penalty = self._counts > 0, params.repetition_penalty
            penalized = mx.where(logits < 0, logits * penalty, logits / penalty)
            logits = mx.where(self._is_repeated(in_reply), penalized, logits)
            logits -= self._counts * params.frequency_penalty
            logits -= in_reply * params.presence_penalty
        if (mask := self._next_token_mask(logits.size)) is not None:
            logits = mx.where(mx.array(mask), logits, -math.inf)
        return logits if self._bias is None else logits + self._bias

    def _is_repeated(self, in_reply: mx.array) -> mx.array:
        if self._recent is None:
            return in_reply | self._in_prompt
        uses = mx.zeros(in_reply.shape)
        return (uses.at[self._recent].add(1) if self._recent.size else uses) > 0

    def _next_token_mask(self, vocabulary: int) -> Any:
        """The NumPy mask of tokens that may come next, or None for all. A grammar comes first."""
        matcher, limiter, last = self.grammar_matcher, self._limiter, None
        if self.last and (matcher or limiter):
            # Read through NumPy: an MLX index operation would queue behind the current step.
            last = int(as_numpy(self.last[0])[self.last[1]])
        allowed = matcher.next_token_mask(last) if matcher else None
        banned = [*self.request.end_tokens] if self._tokens_before_end > 0 else []
        forced = None
        if limiter:
            if last is not None:
                limiter.consume(last)
            forced, self._limiter = limiter.forced, limiter if limiter.is_active else None
            banned += [] if limiter.banned is None else [limiter.banned]
        if forced is None and not banned:
            return allowed
        wanted = np.full(vocabulary, forced is None)
        listed = banned if forced is None else [forced]
        wanted[[token for token in listed if token < vocabulary]] = forced is not None
        if allowed is not None:
            wanted &= allowed
        return wanted if wanted.any() else allowed

    def accept(self, tokens: mx.array, row: int) -> None:
        """Records `tokens[row]` as this sequence's next token, without evaluating it."""
        self.last = tokens, row
        if self._counts is not None:
            self._counts = self._counts.at[tokens[row]].add(1)
        if self._recent is not None and (window := self.request.sampling.repetition_window):
            self._recent = mx.concatenate([self._recent, tokens[row : row + 1]])[-window:]
        self._tokens_before_end -= 1

    def rng_key(self, position: int) -> bytes:
        """The 8 bytes of the random key for the token at `position`."""
        label = f"{self.request.seed} {self.request.choice} {position}"
        return hashlib.blake2b(label.encode(), digest_size=8).digest()


@dataclass(frozen=True)
class SamplerOutput:
    """A step's tokens and logprobs, as lazy arrays. Logprobs are of the unadjusted logits."""

    logits: mx.array  # [batch, vocabulary]
    tokens: mx.array  # [batch]
    logprobs: mx.array  # [batch, 1]
    alternatives: tuple[mx.array, mx.array] | None  # Top ids and their logprobs, each [batch, k].

    @classmethod
    def of(cls, logits: mx.array, tokens: mx.array, alternatives: int) -> "SamplerOutput":
        """Builds the logprobs of `tokens`, and of each row's `alternatives` likeliest tokens."""

        def logprobs_of(ids: mx.array) -> mx.array:
            return mx.take_along_axis(logits, ids, axis=-1) - log_total

        log_total, top = mx.logsumexp(logits, axis=-1, keepdims=True), None
        if count := min(alternatives, logits.shape[-1]):
            ids = mx.argpartition(-logits, count - 1, axis=-1)[:, :count]
            top = ids, logprobs_of(ids)
        return cls(logits, tokens, logprobs_of(tokens[:, None]), top)

    def launch(self, *, with_logprobs: bool) -> None:
        """Starts the evaluation, and does not wait for it."""
        mx.async_eval(self.logits)  # The device works on these while the rest is dispatched.
        mx.async_eval(self.tokens, (self.logprobs, self.alternatives) if with_logprobs else None)

    def read(self, alternatives: Sequence[int]) -> list[OutputToken]:
        """Waits for each row's token. `alternatives` is how many top logprobs each row wants."""
        tokens, logprobs = as_numpy(self.tokens).tolist(), as_numpy(self.logprobs).tolist()
        top: list[list[tuple[int, float]]] = [[] for _ in tokens]
        if self.alternatives:
            ids, scores = (as_numpy(array).tolist() for array in self.alternatives)
            rows = (zip(*row, strict=True) for row in zip(ids, scores, strict=True))
            top = [sorted(row, key=lambda pair: (-pair[1], pair[0])) for row in rows]
        return [
            OutputToken(token, logprob, tuple(pairs[:count]))
            for token, (logprob,), pairs, count in zip(
                tokens, logprobs, top, alternatives, strict=True
            )
        ]


def sample(logits: mx.array, samplers: Sequence[Sampler], positions: Sequence[int]) -> mx.array:
    """Tokens [batch] from float32 `logits` [batch, vocabulary], by the Gumbel-max trick."""
    if any(sampler.adjusts for sampler in samplers):
        logits = mx.stack([sampler.adjust(logits[row]) for row, sampler in enumerate(samplers)])
    params = [sampler.request.sampling for sampler in samplers]
    is_random = [s.temperature >= MIN_TEMPERATURE for s in params]
    if any(is_random):
        temperatures = [s.temperature if s.temperature >= MIN_TEMPERATURE else 1.0 for s in params]
        logits = _truncate(logits / _column(temperatures), params)
        keys = b"".join(
            s.rng_key(position) for s, position in zip(samplers, positions, strict=True)
        )
        noise = mx.vmap(lambda rng_key: mx.random.gumbel(logits.shape[1:], key=rng_key))(
            mx.array(np.frombuffer(keys, "<u4").reshape(-1, 2))
        )
        logits = mx.where(_column(is_random), logits + noise, logits)
    tokens = mx.argmax(logits, axis=-1).astype(mx.int32)
    for row, sampler in enumerate(samplers):
        sampler.accept(tokens, row)
    return tokens


def verify(logits: mx.array, sampler: Sampler, first: int, draft_tokens: Sequence[int]) -> mx.array:
    """The tokens that plain decoding would give from position `first` on.

    `logits` is [len(draft_tokens) + 1, vocabulary]. The result is valid up to and including the
    first token that differs from its draft token, and may end there.
    """
    positions = range(first, first + len(draft_tokens) + 1)
    if not sampler.adjusts:
        return sample(logits, [sampler] * len(positions), positions)
    # One by one, so that no penalty or mask ever counts a token after a rejected draft.
    tokens = []
    for row, draft_token in enumerate((*draft_tokens, None)):
        tokens.append(sample(logits[row : row + 1], [sampler], [positions[row]]))
        if tokens[-1].item() != draft_token or (
            sampler.grammar_matcher and sampler.grammar_matcher.error
        ):
            break
    return mx.concatenate(tokens)


def step_input_tokens(samplers: Sequence[Sampler], given: Sequence[tuple[int, ...]]) -> mx.array:
    """A step's input [batch, tokens]: each row's `given` tokens, or else its last sampled one."""
    if all(given):
        return mx.array(list(given), mx.int32)
    lasts = [sampler.last for sampler in samplers]
    # If the batch is the last step's, its array of tokens is used as it is.
    if lasts[0] and lasts[0][0].size == len(lasts):
        tokens = lasts[0][0]
        if all(last and last[0] is tokens and last[1] == row for row, last in enumerate(lasts)):
            return tokens[:, None]
    rows = [
        last[0][last[1] : last[1] + 1] if last and not token else mx.array(token, mx.int32)
        for last, token in zip(lasts, given, strict=True)
    ]
    return mx.stack(rows)


def _truncate(logits: mx.array, params: Sequence[SamplingParams]) -> mx.array:
    """Applies top-k, then top-p, then min-p, each as a threshold under which logits become -inf."""
    thresholds, vocabulary = [], logits.shape[-1]
    if any(s.top_k or s.top_p < 1 for s in params):
        ranked = -mx.sort(-logits, axis=-1)
        kept = mx.arange(vocabulary) < _column([s.top_k or vocabulary for s in params])
        probabilities = mx.softmax(mx.where(kept, ranked, -math.inf), axis=-1)
        # A sum may round to above 1, which must not drop tokens where top_p is off.
        top_p = _column([s.top_p if s.top_p < 1 else math.inf for s in params])
        kept &= mx.cumsum(probabilities, axis=-1, inclusive=False) < top_p
        last = mx.maximum(kept.sum(axis=-1, keepdims=True), 1) - 1
        thresholds.append(mx.take_along_axis(ranked, last, axis=-1))
    if any(s.min_p for s in params):
        gaps = _column([math.log(s.min_p) if s.min_p else -math.inf for s in params])
        thresholds.append(logits.max(axis=-1, keepdims=True) + gaps)
    for threshold in thresholds:
        logits = mx.where(logits < threshold, -math.inf, logits)
    return logits


def _column(values: Sequence[float]) -> mx.array:
    return mx.array([[value] for value in values])


def _token_counts(tokens: Sequence[int], vocabulary: int) -> mx.array:
    counts = np.bincount(np.array(tokens, np.int64), minlength=vocabulary)
    return mx.array(counts.astype(np.float32))
