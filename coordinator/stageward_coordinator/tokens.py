"""Who may do what. The agents' and the viewers' tokens derive from the operator's, so standbys agree on them."""

import hmac
from typing import Literal

Role = Literal["operator", "agent", "viewer"]


class Tokens:
    """The token of each role, and the check of a request's token against them."""

    def __init__(self, operator: str) -> None:
        self.by_role: dict[Role, str] = {"operator": operator}
        for role in ("agent", "viewer"):
            self.by_role[role] = hmac.new(operator.encode(), f"stageward {role}".encode(), "sha256").hexdigest()
        self.peer_key = hmac.digest(operator.encode(), b"stageward peers", "sha256")
        """What nodes prove to each other, to store and fetch snapshots. It opens nothing on the coordinator."""

    def role_of(self, authorization: str) -> Role | None:
        """The role that the value of an `Authorization` header proves, if any."""
        scheme, _, token = authorization.partition(" ")
        offered = token.strip().encode(errors="replace") if scheme.lower() == "bearer" else b""
        for role, known in self.by_role.items():
            if hmac.compare_digest(offered, known.encode()):
                return role
        return None
