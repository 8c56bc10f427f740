"""Loads what a job gives as a folder or by its name on the Hugging Face hub, and tells why if it cannot."""

import difflib
import glob
import os
import shutil
import time
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from datetime import date
from functools import cached_property
from http import HTTPStatus
from pathlib import Path
from typing import Literal, TypeVar
from urllib.parse import quote

from huggingface_hub import HfApi, constants, get_hf_file_metadata, hf_hub_download, hf_hub_url
from huggingface_hub.errors import (
    EntryNotFoundError,
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    RevisionNotFoundError,
)

from stageward.errors import BadInput
from stageward_proto.phases import Phase
from stageward_worker.workloads.start import Start

T = TypeVar("T")

Kind = Literal["model", "dataset"]

_FIRST_FILES = "config.json", "tokenizer_config.json", "adapter_config.json"
"""A model, a tokenizer and an adapter each have one of these."""
_LOOK_EVERY_S = 0.5
_PAUSES_S = 1, 2, 4
_ANSWER_S = 5
_REMEMBER_S = 60
_NOT_THERE = HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND, HTTPStatus.GONE


class HubOutage(ConnectionError):
    """The hub does not answer. As an `OSError`, this makes the coordinator try again after a pause."""


class Hub:
    """Gives a job's repositories. Each is at one commit for the whole job, whatever is pushed meanwhile."""

    def __init__(self, start: Start) -> None:
        self.start = start
        self.decided: dict[str, str] = dict(start.position.get("decided", {}))
        """Each repository's commit so far, and the first day. What the job's checkpoint has of them stays."""

    def repository(self, setting: str, name: str, kind: Kind = "model", revision: str | None = None) -> "Repository":
        return Repository(self, setting, name, kind, revision)

    def first_day(self) -> date:
        """Return the day on which the job began, so that a chat template that prints it always gives the same text."""
        return date.fromisoformat(self.for_the_job("first day", lambda: date.today().isoformat()))

    def for_the_job(self, what: str, decide: Callable[[], str]) -> str:
        if what not in self.decided:
            shared = self.start.shared
            self.decided[what] = _decided_once(shared / quote(what, ""), decide) if shared else decide()
        return self.decided[what]


def _decided_once(file: Path, decide: Callable[[], str]) -> str:
    """Return what the first of the job's processes has decided. Renaming fails onto a folder that holds anything."""
    if not file.exists():
        draft = file.with_name(uuid.uuid4().hex)
        decision = decide()
        (draft / decision).mkdir(parents=True)
        try:
            draft.rename(file)
        except OSError:
            shutil.rmtree(draft)
    (decision,) = os.listdir(file)
    return decision


class Repository:
    """A folder, or a name on the hub. While the hub is out of reach, the name stands for what is in the cache."""

    def __init__(self, hub: Hub, setting: str, name: str, kind: Kind, revision: str | None) -> None:
        self._hub = hub
        self.setting = setting
        self.name = name
        self._kind = kind
        self._revision = revision
        self.is_folder = os.path.isdir(name)
        if os.path.isabs(name) and not self.is_folder:
            raise self._missing()
        if revision and self.is_folder:
            raise BadInput(f"workload.args.revision: {name} is a folder, which has no revisions. Leave it out.")
        self._trouble: Exception | None = None
        self._asked_at = -float("inf")

    @cached_property
    def commit(self) -> str | None:
        """This is None for a folder."""
        if self.is_folder:
            return None
        return self._hub.for_the_job(f"{self._kind}s/{self.name}@{self._revision or 'main'}", self._resolve)

    def _resolve(self) -> str:
        if self._kind == "dataset":
            return str(self.load(lambda _: HfApi().dataset_info(self.name).sha))
        path = self.load(lambda offline: self._fetch(_FIRST_FILES, self._revision, offline=offline))
        if path is None:
            raise BadInput(f"{self.setting}: '{self.name}' has none of {', '.join(_FIRST_FILES)}. Name another.")
        return Path(path).parent.name  # The cache has a folder for each commit.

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

        commit = self.commit
        return self.download(lambda offline: self._fetch(names, commit, offline=offline, optional=optional), names)

    def download(self, load: Callable[[bool], T], names: Sequence[str] = (), also_watched: Path | None = None) -> T:
        """Do as `load` does, and tell of progress whenever the cache grows, even if another rank makes it grow.

        The share is known if the first of `names` is the file that arrives.
        """
        cache = Path(constants.HF_HUB_CACHE, f"{self._kind}s--{self.name.replace('/', '--')}", "blobs")
        folders = [cache, *([also_watched] if also_watched else [])]
        pool = ThreadPoolExecutor(1, "download")
        loading = pool.submit(self.load, load)
        pool.shutdown(wait=False)
        seen, size = None, None
        while wait([loading], _LOOK_EVERY_S).not_done:
            now = _sizes_in(folders)
            if seen is not None and now != seen:
                size = self._size_of(names[0]) if size is None and names else size
                arriving = max((each for path, each in now.items() if path.suffix == ".incomplete"), default=0)
                self._hub.start.tell(Phase.DOWNLOADING, min(1.0, arriving / size) if size else 0.0)
            seen = now
        if seen is not None:
            self._hub.start.tell(Phase.DOWNLOADING, None)
        return loading.result()

    def _size_of(self, name: str) -> int:
        with suppress(Exception):  # It is only for the bar.
            return get_hf_file_metadata(hf_hub_url(self.name, name, revision=self.commit), timeout=_ANSWER_S).size or 0
        return 0

    def _fetch(
        self, names: Sequence[str], revision: str | None, *, offline: bool, optional: bool = False
    ) -> str | None:
        uncached = None
        for name in names:
            try:
                return hf_hub_download(self.name, name, revision=revision, local_files_only=offline)
            except LocalEntryNotFoundError as error:
                uncached = error
            except EntryNotFoundError:
                pass
        if uncached and not optional:
            raise uncached
        return None

    def _hub_trouble(self, newer_than_s: float) -> Exception | None:
        """Ask the hub once, with a short time-out. The libraries would keep trying for minutes, for each file."""
        if time.monotonic() - self._asked_at >= newer_than_s:
            file = "config.json" if self._kind == "model" else "README.md"
            try:
                get_hf_file_metadata(
                    hf_hub_url(self.name, file, repo_type=self._kind, revision=self._revision), timeout=_ANSWER_S
                )
                self._trouble = None
            except EntryNotFoundError:
                self._trouble = None
            except Exception as error:
                self._trouble = error
            self._asked_at = time.monotonic()
        return self._trouble

    def _explain(self, trouble: Exception) -> HubOutage:
        """Raise `BadInput` unless the trouble is an outage."""
        if isinstance(trouble, GatedRepoError):
            raise BadInput(
                f"{self.setting}: '{self.name}' is gated. Accept its licence on its page at huggingface.co, and set "
                "HF_TOKEN to a token of that account."
            )
        if isinstance(trouble, RevisionNotFoundError):
            raise BadInput(f"workload.args.revision: '{self.name}' has no revision '{self._revision}'. Name another.")
        if isinstance(trouble, HFValidationError) or self._similar_path():
            raise self._missing()
        if isinstance(trouble, HfHubHTTPError) and trouble.response.status_code in _NOT_THERE:
            raise self._missing(f" Nor does the hub offer a {self._kind} of that name. If it is private, set HF_TOKEN.")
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


def _sizes_in(folders: Sequence[Path]) -> dict[Path, int]:
    sizes = {}
    for path in (path for folder in folders for path in folder.rglob("*")):
        with suppress(OSError):  # Files are renamed meanwhile.
            sizes[path] = path.stat().st_size
    return sizes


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
