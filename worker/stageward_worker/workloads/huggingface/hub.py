"""Loads what a job gives as a folder or by its name on the Hugging Face hub, and tells why if it cannot."""

import difflib
import glob
import os
import time
from collections.abc import Callable
from http import HTTPStatus
from typing import Literal, TypeVar

from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download, hf_hub_url
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, HFValidationError, LocalEntryNotFoundError

from stageward.errors import BadInput

T = TypeVar("T")

_PAUSES_S = 1, 2, 4
_ANSWER_S = 5
_REMEMBER_S = 60
_NOT_THERE = HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND, HTTPStatus.GONE


class HubOutage(ConnectionError):
    """The hub does not answer. As an `OSError`, this makes the coordinator try again after a pause."""


class Repository:
    """A folder, or a name on the hub. While the hub is out of reach, the name stands for what is in the cache."""

    def __init__(self, setting: str, name: str, kind: Literal["model", "dataset"] = "model") -> None:
        self.setting, self.name, self._kind = setting, name, kind
        self.is_folder = os.path.isdir(name)
        if os.path.isabs(name) and not self.is_folder:
            raise self._missing()
        self._trouble: Exception | None = None
        self._asked_at = -float("inf")

    def load(self, load: Callable[[bool], T]) -> T:
        """Call `load`, which is told whether it has to do without the network."""
        for pause_s in (*_PAUSES_S, None):
            try:
                return load(self.is_folder or self._hub_trouble(_REMEMBER_S) is not None)
            except BadInput:
                raise
            except Exception as error:  # The HTTP library's own errors are no `OSError`.
                was_away = self._trouble is not None
                trouble = self._trouble if was_away or self.is_folder else self._hub_trouble(0)
                if not trouble and (self.is_folder or not _is_of_network(error)):
                    raise BadInput(f"{self.setting}: cannot load '{self.name}'. {_first_line(error)}") from None
                outage = self._explain(trouble or error)
            if pause_s is not None:
                print(f"{outage} Trying again in {pause_s} s.", flush=True)
                time.sleep(pause_s)
                self._asked_at = -float("inf")
        raise outage

    def file(self, *names: str, optional: bool = False) -> str | None:
        """Return the path of the first of these files that exists. Nobody waits for the hub for an `optional` one."""
        if self.is_folder:
            return next(filter(os.path.isfile, (os.path.join(self.name, name) for name in names)), None)

        def fetch(offline: bool) -> str | None:
            uncached = None
            for name in names:
                try:
                    return hf_hub_download(self.name, name, local_files_only=offline)
                except LocalEntryNotFoundError as error:
                    uncached = error
                except EntryNotFoundError:
                    pass
            if uncached and not optional:
                raise uncached
            return None

        return self.load(fetch)

    def _hub_trouble(self, newer_than_s: float) -> Exception | None:
        """Ask the hub once, with a short time-out. The libraries would keep trying for minutes, for each file."""
        if time.monotonic() - self._asked_at >= newer_than_s:
            file = "config.json" if self._kind == "model" else "README.md"
            try:
                get_hf_file_metadata(hf_hub_url(self.name, file, repo_type=self._kind), timeout=_ANSWER_S)
                self._trouble = None
            except EntryNotFoundError:
                self._trouble = None
            except Exception as error:
                self._trouble = error
            self._asked_at = time.monotonic()
        return self._trouble

    def _explain(self, trouble: Exception) -> HubOutage:
        """Raise `BadInput` unless the trouble is an outage."""
        if isinstance(trouble, HFValidationError) or self._similar_path():
            raise self._missing()
        if isinstance(trouble, HfHubHTTPError) and trouble.response.status_code in _NOT_THERE:
            raise self._missing(
                f" Nor does the hub offer a {self._kind} of that name. If it is private or gated, set HF_TOKEN."
            )
        if constants.HF_HUB_OFFLINE:
            raise self._missing(" Nor does the cache hold it in full, and HF_HUB_OFFLINE forbids asking the hub.")
        return HubOutage(
            f"The Hugging Face hub is out of reach ({_first_line(trouble)}), and '{self.name}' is neither a folder nor "
            "in the cache in full."
        )

    def _missing(self, more: str = "") -> BadInput:
        similar = self._similar_path()
        cure = f"Did you mean {similar}?" if similar else "Relative paths start at the job file's folder."
        what = "folder" if self._kind == "model" else "file or folder"
        return BadInput(f"{self.setting}: there is no {what} {os.path.abspath(self.name)}. {cure}{more}")

    def _similar_path(self) -> str | None:
        """Return a path that the name is likely a slip for. A rank works in the job file's folder."""
        *within, last = self.name.rstrip("/").split("/")
        patterns = [glob.escape("/".join([*within, ""])) + "*", *[f"*/{glob.escape(last)}"] * (len(within) == 1)]
        paths = [path for pattern in patterns for path in glob.glob(pattern + "/" * (self._kind == "model"))]
        by_key = {_last_two(path): path.rstrip("/") for path in paths}
        return next((by_key[key] for key in difflib.get_close_matches(_last_two(self.name), by_key, 1, 0.85)), None)


def _last_two(path: str) -> str:
    return "/".join(path.rstrip("/").lower().split("/")[-2:])


def _is_of_network(error: BaseException | None) -> bool:
    """Whether a transfer has failed, though the hub answers by now."""
    while error:
        if isinstance(error, HfHubHTTPError):
            return error.response.status_code not in _NOT_THERE
        if isinstance(error, ConnectionError | TimeoutError) or type(error).__module__.startswith("http"):
            return True
        error = error.__cause__
    return False


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
