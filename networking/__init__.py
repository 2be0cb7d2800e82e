"""How nodes find, trust and call each other. It moves bytes and knows nothing of models.

It imports neither `inference` nor `node`. Each sub-package imports only those above it:

- proto: the gRPC service and its generated stubs
- security: certificates from the cluster key, and pairing by a short code
- transport: the gRPC client and server, and the Hugging Face Hub client
- discovery: network interfaces, mDNS and network diagnostics
- membership: heartbeats, and who is in the cluster
"""

import os

# Increment this whenever a message between nodes changes.
PROTOCOL_VERSION = 4

# gRPC would print every failed handshake; ringlet explains each once.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
