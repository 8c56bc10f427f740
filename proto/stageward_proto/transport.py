"""gRPC settings that the coordinator and agents have to agree on."""

MAX_MESSAGE_BYTES = 256 << 20
MAX_STREAMED_BYTES = 64 << 10
"""A larger instruction travels as a parcel."""
MAX_HISTORY = 10_000
"""How many steps' results a node keeps for a coordinator that is away."""
MAX_TIMELINE_RANKS, MAX_TIMELINE_OPS = 64, 32_000
"""The dashboard's timeline of a step holds at most this many ranks, and this many ops in all."""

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
    """An agent that has somewhere else to go gives a frozen leader up sooner, as far as that can answer all pings."""
    return [*_stream_options(min(_SLOW_PING_MS, 600 + nodes) if has_standby else _SLOW_PING_MS), *BULK_OPTIONS]


SERVER_OPTIONS = [
    *_stream_options(_SLOW_PING_MS),
    ("grpc.http2.min_ping_interval_without_data_ms", 300),
    ("grpc.so_reuseport", 0),
]
