"""Loads what a job gives as a folder or by its name on the Hugging Face hub, and tells why if it cannot."""

import difflib
import glob
import math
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
_POLL_EVERY_S = 0.5
_RETRY_PAUSES_S = 1, 2, 4
_REQUEST_TIMEOUT_S = 5
_PROBE_VALID_S = 60
"""For how long the last probe of the hub says whether it can be reached."""
_SIMILAR_ENOUGH = 0.85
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
        return date.fromisoformat(self.decide_once("first day", lambda: date.today().isoformat()))

    def decide_once(self, key: str, decide: Callable[[], str]) -> str:
        """Return the result of `decide` that all of the job's processes use, and its resumes too."""
        if key not in self.decided:
            if self.start.shared:
                self.decided[key] = _first_decision(self.start.shared / quote(key, safe=""), decide)
            else:
                self.decided[key] = decide()
        return self.decided[key]


def _first_decision(folder: Path, decide: Callable[[], str]) -> str:
    """Return what the first of the job's processes has decided, which is the name of the only entry in `folder`.

    Only the first can put its draft in place, since renaming fails onto a folder that holds anything.
    """
    if not folder.exists():
        draft = folder.with_name(uuid.uuid4().hex)
        decision = decide()
        (draft / decision).mkdir(parents=True)
        try:
            draft.rename(folder)
        except OSError:
            shutil.rmtree(draft)
    (decision,) = os.listdir(folder)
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
        self._probe_error: Exception | None = None
        """Why the last probe of the hub failed, if it did."""
        self._probed_at = -math.inf

    @cached_property
    def commit(self) -> str | None:
        """The commit that the whole job reads, or None for a folder."""
        if self.is_folder:
            return None
        return self._hub.decide_once(f"{self._kind}s/{self.name}@{self._revision or 'main'}", self._resolve_commit)

    def _resolve_commit(self) -> str:
        if self._kind == "dataset":
            return str(self.load(lambda offline: HfApi().dataset_info(self.name).sha))
        path = self.load(lambda offline: self._fetch(_FIRST_FILES, self._revision, offline=offline))
        if path is None:
            raise BadInput(f"{self.setting}: '{self.name}' has none of {', '.join(_FIRST_FILES)}. Name another.")
        return Path(path).parent.name  # The cache has a folder for each commit.

    def load(self, load: Callable[[bool], T]) -> T:
        """Call `load`, which is told whether it has to do without the network. In an outage, try a few times."""
        for pause_s in (*_RETRY_PAUSES_S, None):
            try:
                offline = self.is_folder or self._probe(max_age_s=_PROBE_VALID_S) is not None
                return load(offline)
            except BadInput:
                raise
            except Exception as error:  # The HTTP library's own errors are no `OSError`.
                outage = self._outage_behind(error)
            if pause_s is not None:
                print(f"{outage} Trying again in {pause_s} s.", flush=True)
                time.sleep(pause_s)
                self._probed_at = -math.inf
        raise outage

    def file(self, *names: str, optional: bool = False) -> str | None:
        """Return the path of the first of these files that exists. In an outage, an `optional` one may be missing."""
        if self.is_folder:
            for name in names:
                path = os.path.join(self.name, name)
                if os.path.isfile(path):
                    return path
            return None
        commit = self.commit
        return self.download(lambda offline: self._fetch(names, commit, offline=offline, optional=optional), names)

    def download(self, load: Callable[[bool], T], names: Sequence[str] = (), also_watched: Path | None = None) -> T:
        """Do as `load` does, and report progress whenever the cache grows, even if another rank makes it grow.

        The share is known if the first of `names` is the file that arrives.
        """
        folders = [Path(constants.HF_HUB_CACHE, f"{self._kind}s--{self.name.replace('/', '--')}", "blobs")]
        if also_watched:
            folders.append(also_watched)
        pool = ThreadPoolExecutor(1, "download")
        loading = pool.submit(self.load, load)
        pool.shutdown(wait=False)
        last_sizes = None
        total_bytes = None
        while wait([loading], _POLL_EVERY_S).not_done:
            sizes = _sizes_in(folders)
            if last_sizes is not None and sizes != last_sizes:
                if total_bytes is None and names:
                    total_bytes = self._size_of(names[0])
                self._hub.start.tell(Phase.DOWNLOADING, _share_downloaded(sizes, total_bytes))
            last_sizes = sizes
        if last_sizes is not None:
            self._hub.start.tell(Phase.DOWNLOADING, None)
        return loading.result()

    def _size_of(self, name: str) -> int:
        """Return a file's size on the hub, or 0 if that is not known."""
        with suppress(Exception):  # It is only for the progress bar.
            url = hf_hub_url(self.name, name, revision=self.commit)
            return get_hf_file_metadata(url, timeout=_REQUEST_TIMEOUT_S).size or 0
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

    def _probe(self, *, max_age_s: float) -> Exception | None:
        """Return why the hub does not offer the repository, or None if it does. A recent answer is used again.

        This asks once, with a short time-out. The libraries would keep trying for minutes, for each file.
        """
        if time.monotonic() - self._probed_at < max_age_s:
            return self._probe_error
        file = "config.json" if self._kind == "model" else "README.md"
        try:
            url = hf_hub_url(self.name, file, repo_type=self._kind, revision=self._revision)
            get_hf_file_metadata(url, timeout=_REQUEST_TIMEOUT_S)
            self._probe_error = None
        except EntryNotFoundError:
            self._probe_error = None
        except Exception as error:
            self._probe_error = error
        self._probed_at = time.monotonic()
        return self._probe_error

    def _outage_behind(self, error: Exception) -> HubOutage:
        """Return the outage that has made a load fail. Raise `BadInput` if the cause is another."""
        if not self.is_folder:
            probe_error = self._probe_error or self._probe(max_age_s=0)
            if probe_error or _is_network_error(error):
                return self._as_outage(probe_error or error)
        raise BadInput(f"{self.setting}: cannot load '{self.name}'. {_first_line(error)}") from None

    def _as_outage(self, error: Exception) -> HubOutage:
        """Return a failed request as an outage. Raise `BadInput` if trying again would not help."""
        if isinstance(error, GatedRepoError):
            raise BadInput(
                f"{self.setting}: '{self.name}' is gated. Accept its licence on its page at huggingface.co, and set "
                "HF_TOKEN to a token of that account."
            )
        if isinstance(error, RevisionNotFoundError):
            raise BadInput(f"workload.args.revision: '{self.name}' has no revision '{self._revision}'. Name another.")
        if isinstance(error, HFValidationError) or self._similar_path():
            raise self._missing()
        if isinstance(error, HfHubHTTPError) and error.response.status_code in _NOT_THERE:
            raise self._missing(f" Nor does the hub offer a {self._kind} of that name. If it is private, set HF_TOKEN.")
        if constants.HF_HUB_OFFLINE:
            raise self._missing(" Nor does the cache hold it in full, and HF_HUB_OFFLINE forbids asking the hub.")
        return HubOutage(
            f"The Hugging Face hub is out of reach ({_first_line(error)}), and '{self.name}' is neither a folder nor "
            "in the cache in full."
        )

    def _missing(self, more: str = "") -> BadInput:
        similar = self._similar_path()
        cure = f"Did you mean {similar}?" if similar else "Relative paths start at the job file's folder."
        what = "folder" if self._kind == "model" else "file or folder"
        return BadInput(f"{self.setting}: there is no {what} {os.path.abspath(self.name)}. {cure}{more}")

    def _similar_path(self) -> str | None:
        """Return a path of which the name is likely a misspelling. A rank works in the job file's folder."""
        *parents, last = self.name.rstrip("/").split("/")
        siblings = glob.escape("/".join([*parents, ""])) + "*"
        patterns = [siblings]
        if len(parents) == 1:  # The name looks like one on the hub, so its first half may be the misspelt one.
            patterns.append(f"*/{glob.escape(last)}")
        if self._kind == "model":
            patterns = [f"{pattern}/" for pattern in patterns]  # Only a folder can be a model.
        paths = {}
        for pattern in patterns:
            for path in glob.glob(pattern):
                paths[_last_two_parts(path)] = path.rstrip("/")
        matches = difflib.get_close_matches(_last_two_parts(self.name), paths, n=1, cutoff=_SIMILAR_ENOUGH)
        return paths[matches[0]] if matches else None


def _share_downloaded(sizes: dict[Path, int], total_bytes: int | None) -> float:
    if not total_bytes:
        return 0.0
    arrived_bytes = max((size for path, size in sizes.items() if path.suffix == ".incomplete"), default=0)
    return min(1.0, arrived_bytes / total_bytes)


def _sizes_in(folders: Sequence[Path]) -> dict[Path, int]:
    sizes = {}
    for folder in folders:
        for path in folder.rglob("*"):
            with suppress(OSError):  # Files are renamed meanwhile.
                sizes[path] = path.stat().st_size
    return sizes


def _last_two_parts(path: str) -> str:
    return "/".join(path.rstrip("/").lower().split("/")[-2:])


def _is_network_error(error: BaseException | None) -> bool:
    """Whether an error, or one that has caused it, is that of a failed transfer."""
    while error:
        if isinstance(error, HfHubHTTPError):
            return error.response.status_code not in _NOT_THERE
        if isinstance(error, ConnectionError | TimeoutError) or type(error).__module__.startswith("http"):
            return True
        error = error.__cause__
    return False


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
