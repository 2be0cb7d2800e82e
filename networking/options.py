"""gRPC settings, the same at both ends."""

MAX_MESSAGE_BYTES = 256 * 2**20

GRPC_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    ("grpc.enable_http_proxy", 0),  # Peers are on the LAN, whatever the proxy variables say.
    ("grpc.so_reuseport", 0),  # Or two nodes would silently share a port.
    ("grpc.use_local_subchannel_pool", 1),  # A new channel must not inherit an old one's back-off.
    ("grpc.enable_retries", 0),
)
