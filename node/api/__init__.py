"""The HTTP API: three dialects, the routes that manage the cluster, and the viewer.

A dialect is one vendor's JSON. Each translates its bodies into the same `Request`, and the same
events back into its own replies. The layers, lowest first, where each imports only those before it:

- common/: what the dialects share, including the one handler that generates.
- openai/, anthropic/, ollama/: the dialects.
- admin/: ringlet's own routes, for the cluster and its models, requests, settings and keys.
- viewer/: the web page.
- access.py, errors.py, openapi.py: who may call, errors as JSON, and /openapi.json.
- server.py: the application, with its list of route tables, and its listening sockets.

Handlers are in the files named `*routes.py`. The files beside them translate, and do no I/O.

To add a route, add a handler to the `routes` table of the sub-package that it belongs to. To add a
dialect, make a sub-package like anthropic/, the smallest: a `Body`, an `Exchange` and a route
table. Then list the table in server.py, the error shape in errors.py and the body in openapi.py.

It may import `inference`, `networking`, and the sub-packages of `node` up to `serving`.
"""
