"""gRPC settings that the coordinator and agents have to agree on."""

MAX_MESSAGE_BYTES = 256 << 20
MAX_STREAMED_BYTES = 64 << 10
"""A larger instruction travels as a parcel."""
MAX_HISTORY = 10_000
"""How many steps' results a node keeps for a coordinator that is away."""
MAX_TIMELINE_RANKS = 64
"""The dashboard's timeline of a step holds at most this many ranks."""
MAX_TIMELINE_OPS = 32_000
"""It holds at most this many ops of all ranks together."""

Options = list[tuple[str, int]]
BULK_OPTIONS = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
_SLOW_PING_MS = 2000


def _stream_options(ping_ms: int) -> Options:
    return [
        ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
        ("grpc.keepalive_time_ms", ping_ms),
        ("grpc.keepalive_timeout_ms", ping_ms * 3 // 2),
        ("grpc.http2.ping_timeout_ms", ping_ms * 3 // 2),  # Without it, keepalive never notices a frozen peer.
        ("grpc.http2.max_pings_without_data", 0),
    ]


def client_options(nodes: int = 0, *, has_standby: bool = False) -> Options:
    """Return the options of an agent's stream, in a cluster of that many nodes."""
    ping_ms = _SLOW_PING_MS
    if has_standby:  # It then gives a frozen leader up sooner, but a leader has to answer the pings of all nodes.
        ping_ms = min(_SLOW_PING_MS, 600 + nodes)
    return [*_stream_options(ping_ms), *BULK_OPTIONS]


SERVER_OPTIONS = [
    *_stream_options(_SLOW_PING_MS),
    ("grpc.http2.min_ping_interval_without_data_ms", 300),
    ("grpc.so_reuseport", 0),
]
