"""gRPC stubs, made from peer.proto by scripts/make_stubs.py."""
