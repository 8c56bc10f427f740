"""gRPC settings that the coordinator and agents have to agree on."""

MAX_MESSAGE_BYTES = 256 << 20
MAX_HISTORY = 10_000
"""How many steps' results a node keeps for a coordinator that is away."""
MAX_TIMELINE_RANKS, MAX_TIMELINE_OPS = 64, 32_000
"""The dashboard's timeline of a step holds at most this many ranks, and this many ops in all."""

_COMMON = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.keepalive_time_ms", 2000),
    ("grpc.keepalive_timeout_ms", 3000),
    ("grpc.http2.ping_timeout_ms", 3000),  # Without it, keepalive never notices a frozen peer.
    ("grpc.http2.max_pings_without_data", 0),
]
CLIENT_OPTIONS = [*_COMMON, ("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
SERVER_OPTIONS = [*_COMMON, ("grpc.http2.min_ping_interval_without_data_ms", 1000), ("grpc.so_reuseport", 0)]
