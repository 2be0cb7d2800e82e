"""Clients of a cluster under test, which compare each reply with the undisturbed one."""

import json
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError

from scripts.chaos.cluster import Cluster
from scripts.dev.checkpoints import NEVER_END

EQUAL, INGRESS_LOST = "equal", "ended with its ingress"


def request(model: str, number: int, prompt: str, length: int) -> dict[str, Any]:
    """The body of a streamed completion. An even `number` is greedy, and an odd one seeded."""
    sampling = {"seed": number, "frequency_penalty": 0.1} if number % 2 else {"temperature": 0}
    body = {"model": model, "prompt": prompt, "max_tokens": length, "stream": True}
    return body | sampling | NEVER_END


class Clients:
    """Sends requests from any thread, and counts in `outcomes` how each reply ended."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster, self.outcomes = cluster, Counter[str]()
        self._counting = threading.Lock()

    @property
    def all_answered(self) -> bool:
        return self.outcomes.keys() <= {EQUAL, INGRESS_LOST}

    def reply(self, ingress: int, body: object, arrivals: list[float] | None = None) -> str:
        """A reply's text. The monotonic time of each piece is added to `arrivals`."""
        text = ""
        try:
            response = self.cluster.open(ingress, "/v1/completions", body)
        except HTTPError as error:
            with error:
                raise ValueError(f"{error.status} {json.load(error)['error']['message']}") from None
        with response:
            for line in response:
                if line.startswith(b"data: [DONE]"):
                    return text
                if line.startswith(b"data: {"):
                    if "error" in (chunk := json.loads(line[6:])):
                        raise ValueError(chunk["error"]["message"])
                    text += (piece := "".join(choice["text"] for choice in chunk["choices"]))
                    if piece and arrivals is not None:
                        arrivals.append(time.monotonic())
        raise ValueError("the stream was cut")

    def check(
        self,
        ingress: int,
        body: object,
        expected: Callable[[], Collection[str]],
        arrivals: list[float] | None = None,
    ) -> str | None:
        """Count a reply, and return its text if it ended. `expected` is asked at its end."""
        transitions, text = self.cluster.transitions[ingress], None
        try:
            text = self.reply(ingress, body, arrivals)
            outcome = EQUAL if text in expected() else "DIFFERENT"
        except (OSError, HTTPException, ValueError) as error:
            survived = transitions % 2 == 0 and transitions == self.cluster.transitions[ingress]
            outcome = f"FAILED: {error}" if survived else INGRESS_LOST
        self.count(outcome)
        return text

    def count(self, outcome: str) -> None:
        with self._counting:
            if outcome not in (EQUAL, INGRESS_LOST, *self.outcomes):
                print(outcome, flush=True)
            self.outcomes[outcome] += 1


class Stream:
    """A client that repeats one request for "model", through one node, until it is told to stop.

    After the model's folder is replaced, a reply is wholly the old revision's or the new one's.
    Once one has been the new one's, all must be.
    """

    def __init__(self, number: int, clients: Clients) -> None:
        self._clients, self._cluster = clients, clients.cluster
        self.ingress = number % len(self._cluster.nodes)
        self._body = request("model", number, "chaos" * (number + 1), 100 + 10 * number)
        self._texts = {
            revision: clients.reply(self.ingress, self._body | {"model": revision})
            for revision in ("other", "model")
        }
        self.revision = "model"  # Of its last reply.
        self.arrivals: list[float] = []

    def run(self, stop: threading.Event) -> None:
        def expected() -> list[str]:
            return [self._texts[revision] for revision in (self.revision, self._cluster.revision)]

        while not stop.is_set():
            text = self._clients.check(self.ingress, self._body, expected, self.arrivals)
            self.revision = next((r for r, t in self._texts.items() if t == text), self.revision)
            if text is None:
                time.sleep(0.2)
            while self._cluster.transitions[self.ingress] % 2 and not stop.is_set():
                time.sleep(0.2)
