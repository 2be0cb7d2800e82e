"""Prometheus metrics, and one log line a request. Neither holds a prompt, query string or key."""

import logging
import time
from collections.abc import Iterator, Mapping

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from inference.core.outputs import Usage
from node.api.common.caller import CALLER, tenant_of
from node.cluster.requests import KeyUsage
from node.cluster.view import ClusterView

log = logging.getLogger(__name__)

CLIENT_CLOSED_REQUEST = 499  # nginx's status for a client that hung up.
_LATENCY_BUCKETS = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics:
    """The counters and histograms of the HTTP requests that this node has served."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        self.active = 0  # POSTs in flight. A GET, such as the viewer's stream, is no work to drain.
        self.requests = Counter(
            "ringlet_requests", "Finished HTTP requests.", ["route", "status"], registry=registry
        )
        self.seconds = Histogram(
            "ringlet_request_seconds", "Until the last byte.", ["route"],
            buckets=_LATENCY_BUCKETS, registry=registry,
        )  # fmt: skip
        self.first_token = Histogram(
            "ringlet_first_token_seconds", "Until a reply's first token.", ["model"],
            buckets=_LATENCY_BUCKETS, registry=registry,
        )  # fmt: skip
        self.tokens = Counter(
            "ringlet_tokens", "Of replies that have ended.", ["model", "kind"], registry=registry
        )
        active = Gauge("ringlet_requests_active", "POST requests under way.", registry=registry)
        active.set_function(lambda: self.active)


METRICS = web.AppKey("meters", Metrics)
# Set at a stream's last event. Codex hangs up as soon as it has that, which counts as a 200.
ANSWERED = web.RequestKey("answered", bool)
_SUMMARY = web.RequestKey("summary", str)


def record_usage(request: web.Request, model: str, usage: Usage) -> None:
    """Count a reply that has ended, and add it to its request's log line."""
    metrics = request.app[METRICS]
    metrics.tokens.labels(model, "prompt").inc(usage.prompt_tokens)
    metrics.tokens.labels(model, "cached").inc(usage.cached_tokens)
    metrics.tokens.labels(model, "completion").inc(usage.completion_tokens)
    metrics.first_token.labels(model).observe(usage.first_token_seconds)
    request[_SUMMARY] = (
        f", {model!r}, {usage.prompt_tokens} tokens in, {usage.completion_tokens} out, "
        f"{usage.tokens_per_second:.1f} a second"
    )


@web.middleware
async def observe_request(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Middleware that counts, times and logs each request."""
    metrics, started, status = request.app[METRICS], time.perf_counter(), CLIENT_CLOSED_REQUEST
    is_post = request.method == "POST"
    metrics.active += is_post
    try:
        response = await handler(request)
        status = response.status
        return response
    finally:
        metrics.active -= is_post
        status = 200 if status == CLIENT_CLOSED_REQUEST and request.get(ANSWERED) else status
        seconds = time.perf_counter() - started
        # Label by the route's pattern: paths would give the metrics unbounded cardinality.
        resource = request.match_info.route.resource
        route = resource.canonical if resource else "unknown"
        metrics.requests.labels(route, str(status)).inc()
        metrics.seconds.labels(route).observe(seconds)
        level = logging.DEBUG if route.startswith("/viewer/") and status < 400 else logging.INFO
        client = (
            f"{request[CALLER].name} at {request.remote}" if tenant_of(request) else request.remote
        )
        request_line = f"{client} {request.method} {request.rel_url.raw_path[:200]!r}"
        log.log(
            level,
            "%s %d in %.0f ms%s",
            request_line,
            status,
            seconds * 1e3,
            request.get(_SUMMARY, ""),
        )


class NodeGauges(Collector):
    """The gauges of this node alone, so that a sum over all scraped nodes counts nothing twice."""

    def __init__(self, view: ClusterView) -> None:
        self._view = view

    def collect(self) -> Iterator[GaugeMetricFamily]:
        view, own = self._view, self._view.own
        for name, about, value in (
            ("cluster_nodes", "Live members, this one included.", len(view.nodes)),
            ("memory_budget_bytes", "What this node may lease.", own.budget),
            ("memory_used_bytes", "What it has leased.", own.used),
            ("sequences", "Sequences with a cache here.", own.sequences),
        ):
            yield GaugeMetricFamily(f"ringlet_{name}", about, value)
        leases = GaugeMetricFamily(
            "ringlet_lease_bytes", "Leased to each model.", labels=["model", "pipeline"]
        )
        for lease in own.leases:
            leases.add_metric([lease.model, lease.pipeline], lease.size)
        links = GaugeMetricFamily(
            "ringlet_link_rtt_seconds", "The round trip to each peer.", labels=["peer", "name"]
        )
        for peer, rtt_ms in own.rtt_ms.items():
            links.add_metric([peer, view.name_of(peer)], rtt_ms / 1000)
        yield from (leases, links)


class KeyCounters(Collector):
    """What each key has asked of this node, by its name."""

    def __init__(self, usage: Mapping[str, KeyUsage]) -> None:
        self._usage = usage

    def collect(self) -> Iterator[CounterMetricFamily]:
        requests = CounterMetricFamily("ringlet_key_requests", "Sent to a model.", labels=["key"])
        tokens = CounterMetricFamily("ringlet_key_tokens", "So far.", labels=["key", "kind"])
        for name, usage in self._usage.items():
            requests.add_metric([name], usage.requests)
            tokens.add_metric([name, "prompt"], usage.prompt_tokens)
            tokens.add_metric([name, "cached"], usage.cached_tokens)
            tokens.add_metric([name, "completion"], usage.completion_tokens)
        yield from (requests, tokens)
