"""Each module here has `routes`, and all of them are served."""

import importlib
import pkgutil

from aiohttp import web


def all_routes() -> list[web.AbstractRouteDef]:
    names = sorted(module.name for module in pkgutil.iter_modules(__path__))
    modules = (importlib.import_module(f"{__name__}.{name}") for name in names)
    return [route for module in modules for route in module.routes]
