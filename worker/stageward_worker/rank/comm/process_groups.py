"""Explains why a workload cannot make a process group at MASTER_PORT, where Stageward's own store listens."""

import os
from typing import Any, NoReturn
from urllib.parse import urlsplit

from stageward.errors import BadInput
from stageward_worker.private_torch import rendezvous, rendezvous_handlers


def refuse_process_groups() -> None:
    """Make `init_process_group` raise `BadInput` in this process, if it would meet its peers at MASTER_PORT."""
    if not rendezvous.holds:
        return
    handlers = rendezvous_handlers()
    meet_over_tcp = handlers["tcp"]

    def unless_at_master_port(url: str, **options: Any) -> Any:
        if str(urlsplit(url).port) == os.environ.get("MASTER_PORT"):
            _refuse()
        return meet_over_tcp(url, **options)

    handlers.update(env=_refuse, tcp=unless_at_master_port)


def _refuse(*_: object, **__: object) -> NoReturn:
    raise BadInput(
        "workload: it calls torch.distributed.init_process_group, itself or through a library. Stageward connects the "
        "ranks by itself, and could neither watch nor abort such a group, nor bring a new rank into it. Remove the "
        "call, and write the workload as for one process."
    )
