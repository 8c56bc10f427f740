"""Ops, in the text form of PyTorch's schedule CSV: `<stage><action><micro-batch>`."""

import re
from typing import Literal, NamedTuple, cast

Action = Literal["F", "B", "I", "W", "SEND_F", "RECV_F", "SEND_B", "RECV_B"]
ChannelId = tuple[int, int]
"""One direction between two stages: the stage that sends, and the stage that receives."""

COMPUTE = frozenset({"F", "B", "I", "W"})
SENDS = frozenset({"SEND_F", "SEND_B"})
RECEIVES = frozenset({"RECV_F", "RECV_B"})

TRANSFERS: tuple[Action, ...] = ("SEND_F", "RECV_F", "SEND_B", "RECV_B")

_FAR_END: dict[Action, tuple[int, Action]] = {
    "SEND_F": (+1, "RECV_F"),
    "RECV_F": (-1, "SEND_F"),
    "SEND_B": (-1, "RECV_B"),
    "RECV_B": (+1, "SEND_B"),
}
_TEXT = re.compile(r"([0-9]{1,9})(F|B|I|W|SEND_F|RECV_F|SEND_B|RECV_B)([0-9]{1,9})")
OP_FORM = "Write <stage><action><micro-batch>, such as 0F3, with F, B, I, W, SEND_F, RECV_F, SEND_B or RECV_B."


class Op(NamedTuple):
    """One piece of a stage's work on one micro-batch: either compute, or one end of a transfer.

    F is a forward and B a whole backward. A split backward is I, for the input gradient, and W, for the weight
    gradients. `SEND_F` and `RECV_F` carry activations to the next stage, and `SEND_B` and `RECV_B` carry gradients
    back. A transfer is numbered by the stage at its own end, so `0SEND_F2` pairs with `1RECV_F2`.
    """

    stage: int
    action: Action
    microbatch: int

    def __str__(self) -> str:
        return f"{self.stage}{self.action}{self.microbatch}"

    def doing(self, action: Action) -> "Op":
        """Return the op that does `action` for the same stage and micro-batch."""
        return Op(self.stage, action, self.microbatch)

    @property
    def partner(self) -> "Op":
        """The other end of this transfer."""
        offset, action = _FAR_END[self.action]
        return Op(self.stage + offset, action, self.microbatch)

    @property
    def channel(self) -> ChannelId:
        offset, _ = _FAR_END[self.action]
        far_stage = self.stage + offset
        return (self.stage, far_stage) if self.action in SENDS else (far_stage, self.stage)


def parse_op(text: str) -> Op | None:
    match = _TEXT.fullmatch(text.strip().upper())
    return Op(int(match[1]), cast(Action, match[2]), int(match[3])) if match else None
