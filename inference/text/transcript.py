"""One choice's tokens as text events, and its journal as it grows."""

from dataclasses import replace

from inference.events import Event, Finish, Finished, Logprob, Progress, Text, Token
from inference.request import Chat, Journal, Request
from inference.text.detokenizer import Detokenizer
from inference.text.stops import StopScanner
from inference.text.tokenizer import Tokenizer


class Transcript:
    def __init__(
        self, index: int, journal: Journal, request: Request, tokenizer: Tokenizer
    ) -> None:
        self._index, self._journal, self._tokenizer = index, journal, tokenizer
        self._prompt = request.prompts[index // request.n]
        # A chat's reply is a text of its own; a completion goes on from its prompt.
        after = () if isinstance(self._prompt, Chat) else journal.prompt
        self._detokenizer = Detokenizer(tokenizer.decode, after)
        self._stops = StopScanner(request.stop)
        self._wants_logprobs = request.logprobs is not None
        self._echo_due = request.echo
        self._scores: list[Token] = []
        self._logprobs: list[Logprob] = []  # Of tokens whose text is still held back.
        self.reply: list[int] = []
        self.finished = False

    def journal(self) -> Journal:
        """Submitted to any pipeline of the model, this goes on from the last token fed."""
        scoring = self._journal.score_prompt and self._echo_due
        self._scores.clear()  # The new pipeline scores the prompt from its start.
        return replace(self._journal, reply=tuple(self.reply), score_prompt=scoring)

    def feed(self, progress: Progress) -> list[Event]:
        self._scores += progress.scores
        events: list[Event] = []
        if self._echo_due and (progress.tokens or progress.finish):
            events.append(self._echo())
        text = ""
        for token in progress.tokens:
            text += self._take(token)
            if self._stops.found:
                break
        if progress.finish and not self._stops.found:
            text += self._stops.feed(self._detokenizer.flush()) + self._stops.flush()
        finish = Finish.STOP if self._stops.found else progress.finish
        if text or (finish and self._logprobs):
            events.append(Text(self._index, text, tuple(self._logprobs)))
            self._logprobs.clear()
        if finish:
            self.finished = True
            events.append(Finished(self._index, finish, self._stops.found))
        return events

    def _take(self, token: Token) -> str:
        self.reply.append(token.id)
        if token.id in self._journal.end_tokens:
            return ""
        if self._wants_logprobs:
            self._logprobs.append(self._logprob(token))
        return self._stops.feed(self._detokenizer.feed(token.id))

    def _echo(self) -> Text:
        self._echo_due = False
        tokens = self._journal.prompt
        text = self._prompt if isinstance(self._prompt, str) else self._tokenizer.decode(tokens)
        if not self._wants_logprobs:
            return Text(self._index, text)
        first = Logprob(self._tokenizer.piece(tokens[0]), None)
        return Text(self._index, text, (first, *map(self._logprob, self._scores)))

    def _logprob(self, token: Token) -> Logprob:
        piece = self._tokenizer.piece
        alternatives = tuple((piece(other), logprob) for other, logprob in token.alternatives)
        return Logprob(piece(token.id), token.logprob, alternatives)
