"""Finds where an op comes from: the user's lines, and the framework's purpose and module.

It reads the stack of the thread that issues the op. What a piece of code stands for is worked out only once.
"""

from types import CodeType, FrameType
from typing import Any, NamedTuple

from stageward_worker.script.watcher import private_torch
from stageward_worker.script.watcher.frames import Frame, is_users, without_ours
from stageward_worker.script.watcher.module_names import ModuleName, ModuleNames
from stageward_worker.script.watcher.purposes import OpPurpose

Line = tuple[str, int]

_LINES = 2
"""A script often communicates through one function of its own, so that only the caller tells its ops apart."""
_MOST_ROLES = 50_000
_NO_MODULE = ModuleName("")
_OWN = OpPurpose.OWN


class OpOrigin(NamedTuple):
    """Where an op comes from. Its fields are those of `Origin` in `script.proto`."""

    group: str
    name: str
    purpose: OpPurpose = OpPurpose.OWN
    lines: tuple[Line, ...] = ()
    module: ModuleName = _NO_MODULE
    unused: tuple[str, ...] = ()

    def as_json(self, group_key: str) -> dict[str, Any]:
        return {
            "group": group_key,
            "name": self.name,
            "purpose": self.purpose,
            "places": [{"file": file, "line": line} for file, line in self.lines],
            "module": self.module.path,
            "module_position": self.module.position,
            "unused": self.unused,
        }


class _Role(NamedTuple):
    """What a frame tells about an op. It holds the code, so that no other can get the same id."""

    code: CodeType
    is_users: bool
    issuer: private_torch.Issuer | None


class Origins:
    """Reads origins from stacks."""

    def __init__(self) -> None:
        self.module_names = ModuleNames()
        self._roles: dict[int, _Role] = {}
        self._local_events: dict[tuple[int, int, OpPurpose], OpOrigin] = {}

    def find(self, group: str, name: str, frame: FrameType | None, *, is_own_thread: bool = True) -> OpOrigin:
        """Return the origin of an op that is issued in this frame.

        Of the frameworks' functions below the user's line, the outermost has the purpose, as when a state dict
        gathers DTensors. Another thread's variables cannot be read safely, so its op gets no module.
        """
        purpose = _OWN
        module = _NO_MODULE
        unused: tuple[str, ...] = ()
        lines: list[Line] = []
        roles = self._roles
        while frame:
            code, is_own, issuer = roles.get(id(frame.f_code)) or self._add_role(frame)
            if is_own:
                line = code.co_filename, frame.f_lineno
                if line not in lines:  # A comprehension has the same line as its function.
                    lines.append(line)
                if len(lines) == _LINES:
                    break
            elif issuer and not lines:
                if not (issuer.is_fallback and purpose is not _OWN):
                    purpose = issuer.purpose
                if issuer.subject and is_own_thread and module is _NO_MODULE:
                    subject, unused = issuer.subject(frame.f_locals)
                    module = self.module_names.of(subject)
                if issuer.is_final:
                    break
            frame = frame.f_back
        return OpOrigin(group, name, purpose, tuple(lines), module, unused)

    def local_event(self, purpose: OpPurpose, frame: FrameType | None) -> OpOrigin:
        """Return the origin of an event that concerns no other rank. It has only the user's innermost line."""
        roles = self._roles
        while frame:
            code, is_own, _ = roles.get(id(frame.f_code)) or self._add_role(frame)
            if is_own:
                key = id(code), frame.f_lasti, purpose
                if key not in self._local_events:
                    self._local_events[key] = OpOrigin("", "", purpose, ((code.co_filename, frame.f_lineno),))
                return self._local_events[key]
            frame = frame.f_back
        return OpOrigin("", "", purpose)

    def _add_role(self, frame: FrameType) -> _Role:
        if len(self._roles) > _MOST_ROLES:  # A script may generate code without end.
            self._roles.clear()
            self._local_events.clear()
        code = frame.f_code
        issuer = private_torch.issuer_of(frame)
        is_own = not issuer and any(map(is_users, without_ours([Frame(code.co_filename, code.co_name, 0)])))
        role = self._roles[id(code)] = _Role(code, is_own, issuer)
        return role
