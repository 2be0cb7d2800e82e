"""Anthropic's Messages API. Of `node.api` it imports `common`.

- routes.py: the handlers.
- body.py: the request body, and its translation into a `Request`.
- messages.py: events as Anthropic's replies, and the error shape.
- models.py: the list of models in Anthropic's shape.
"""
