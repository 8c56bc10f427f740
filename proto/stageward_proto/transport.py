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
_QUICKEST_PING_MS = 600
_SLOW_PING_MS = 2500
"""A ping follows this much silence, which is more than lies between the heartbeats of 2,048 nodes."""
_SLOWEST_PING_MS = 5000
_LONGEST_ANSWER_MS = 3000


def _stream_options(ping_ms: int) -> Options:
    answer_ms = min(ping_ms * 3 // 2, _LONGEST_ANSWER_MS)
    return [
        ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
        ("grpc.keepalive_time_ms", ping_ms),
        ("grpc.keepalive_timeout_ms", answer_ms),
        ("grpc.http2.ping_timeout_ms", answer_ms),  # Without it, keepalive never notices a frozen peer.
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.http2.bdp_probe", 0),  # It sizes the window by pings, which cost about as much as the heartbeats.
    ]


def agent_ping_ms(nodes: int, *, has_standby: bool) -> int:
    """Return after how much silence an agent pings its leader, which has to answer the pings of that many nodes.

    An agent that has a standby to go to gives a frozen leader up sooner.
    """
    least_ms = _QUICKEST_PING_MS if has_standby else _SLOW_PING_MS
    return min(max(least_ms, _QUICKEST_PING_MS + nodes), _SLOWEST_PING_MS)


def client_options(ping_ms: int) -> Options:
    """Return the options of an agent's stream."""
    return [*_stream_options(ping_ms), *BULK_OPTIONS]


SERVER_OPTIONS = [
    *_stream_options(_SLOW_PING_MS),
    ("grpc.http2.min_ping_interval_without_data_ms", 300),
    ("grpc.so_reuseport", 0),
]
