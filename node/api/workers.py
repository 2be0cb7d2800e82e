"""What the routes of models that run whole share."""

from collections.abc import Awaitable, Callable
from functools import partial

from aiohttp import web

from inference.jobs import Job, JobResult
from inference.kinds import ModelKind, wrong_job
from node.api.http import SERVICES

Work = Callable[[Job], Awaitable[JobResult]]


async def find_worker(request: web.Request, name: str | None, kind: ModelKind) -> tuple[str, Work]:
    """The model's id, and a way to give it jobs. A model of another kind is never loaded."""
    services = request.app[SERVICES]
    model = services.naming.resolve(name)
    if (found := await services.library.kind(model)) is not kind:
        raise wrong_job(model, found)
    return model, partial(services.ingress.work, model)
