"""Foundations that the rest of `node` shares.

- config: a node's options, and the parsers of their values
- home: the cluster key file and the records of running nodes
- log_file: writing, rotating and reading a home's log
- macos: calls to macOS's programs, and the machine's names and identity
- named_keys: named API keys, and the file of their hashes
- process: the limit on open files, and a node as a child process
- sockets: binding listening sockets
- tasks: asyncio helpers for background, shared and cached work
- tls: the certificates of the HTTP API
- validation: making pydantic stop at the first error

It may import `inference.core` and `networking`, and no other part of `node`.
"""
