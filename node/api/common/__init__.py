"""What every dialect shares. It imports no other part of `node.api`.

- body.py: parsing JSON within limits, and `Body`, the base of every request body.
- fields.py, content.py: sampling options, tools, and a message's text and media.
- custom_tools.py: OpenAI's tools that take free text, as functions.
- exchange.py: `Exchange`, the interface that a dialect implements.
- client.py: whether a client is on this machine.
- caller.py: whose key a request came with, and what a plain key may use.
- pacing.py: the turns and the limit that keep one key's burst from filling the node.
- uploads.py: reading a body, within limits on its size, its pace and the large ones held at once.
- http.py: a handler's access to the node's services and the request's JSON.
- progress.py: names a request's client, and words its progress for a stream.
- streaming.py: writing a streamed response, with keep-alives.
- image_urls.py: fetching the images that a request names by URL.
- metrics.py: Prometheus metrics and the request log.
- handler.py: running an exchange, or a job, on the cluster.
"""
