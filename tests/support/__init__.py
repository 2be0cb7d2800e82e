"""Helpers for tests. Those that scripts need too are in `scripts.dev`.

- `nodes`: starts real nodes, and sends them requests.
- `forking`, `preloaded`: start those nodes quickly, from a fork server.
- `commands`: runs the command line.
- `browser`: drives the viewer in headless Chromium.
- `webkit`: the same in WebKitGTK, for `pytest --webkit`.
- `hub`: a Hugging Face Hub and a SOCKS proxy, on loopback.
- `models`: configs of tiny models.
- `scripted_models`, `scripted/`: tiny models whose replies a test dictates.
- `images`: image files, and request parts that carry them.
"""
