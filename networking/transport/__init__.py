"""Clients and servers that move bytes.

- peers: gRPC over mutual TLS between nodes
- framing: how a reply is divided into gRPC messages
- probe: a check that a peer's process is running and can be reached
- hub: listings, searches and downloads from the Hugging Face Hub

It may import `networking.proto` and `networking.security`.
"""
