"""Finds what the entries of `text` stand for: files, the files of folders and patterns, and datasets."""

import glob
import os
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from stageward.errors import BadInput
from stageward.finetuning import may_be_on_hub
from stageward.schema import suggest
from stageward_worker.extras import require
from stageward_worker.workloads.huggingface.hub import Repository
from stageward_worker.workloads.huggingface.text.rows import SUFFIXES, format_of

_NO_DATA = re.compile(r"(readme|licen[sc]e|dataset_infos?)(\..*)?", re.IGNORECASE)
_SPLITS = {"train": "train|training", "validation": "validation|valid|val|dev", "test": "test|testing|eval|evaluation"}
_LOOK_EVERY_S = 0.5


class Split(NamedTuple):
    """Rows that the `datasets` library has on disk."""

    name: str
    rows: Any


Source = Path | Split


def stamp_of(source: Source) -> tuple[object, ...]:
    """Return something that changes whenever the source does."""
    if isinstance(source, Split):
        return source.name, source.rows._fingerprint
    return str(source), source.stat().st_size, source.stat().st_mtime_ns


class Finder:
    """Looks for the sources of one setting, `text` or `eval_text`. `on_download` is called while a dataset arrives."""

    def __init__(self, setting: str, subset: str | None, split: str, on_download: Callable[[], object]) -> None:
        self._setting, self._subset, self._split, self._on_download = setting, subset, split, on_download
        self.warnings: list[str] = []

    def find(self, entries: Sequence[str]) -> list[Source]:
        return [source for entry in entries for source in self._sources_of(entry)]

    def _sources_of(self, entry: str) -> Sequence[Source]:
        path = Path(entry).absolute()
        if os.path.isfile(path):
            return [path]
        if os.path.isdir(path):
            is_saved = any((path / name).is_file() for name in ("dataset_dict.json", "state.json"))
            return [self._saved(path)] if is_saved else self._files_in(path)
        if may_be_on_hub(entry):
            return [self._from_hub(entry)]
        root = next(filter(os.path.isdir, path.parents))  # Its own name is no pattern, whatever is in it.
        pattern = str(path.relative_to(root))
        found = [root / name for name in glob.glob(pattern, root_dir=root, recursive=True)]
        if files := sorted(filter(Path.is_file, found), key=_in_natural_order):
            return files
        what = "no file matches" if glob.has_magic(pattern) else "there is no file"
        raise BadInput(f"{self._setting}: {what} {path}. Relative paths start at the job file's folder.")

    def _files_in(self, folder: Path) -> list[Path]:
        names = sorted(glob.glob("**", root_dir=folder, recursive=True), key=_in_natural_order)
        names = [name for name in names if (folder / name).is_file() and not _NO_DATA.fullmatch(Path(name).name)]
        taken = [name for name in names if format_of(Path(name)) in SUFFIXES]
        taken = self._of_its_split(taken, folder)
        if not taken:
            raise BadInput(f"{self._setting}: the folder {folder} has no file that ends in {', '.join(SUFFIXES)}.")
        if others := sorted(set(names) - set(taken)):
            listed = ", ".join(others[:3]) + f" and {len(others) - 3} more" * (len(others) > 3)
            self.warnings.append(f"{self._setting}: these files of {folder} are left out: {listed}.")
        return [folder / name for name in taken]

    def _of_its_split(self, names: list[str], folder: Path) -> list[str]:
        """A word within a name, as in `dev_questions`, tells a split only if every file's name has such a word."""
        splits = {split: list(filter(_mentions(split), names)) for split in (self._split, *_SPLITS)}
        if {name for files in splits.values() for name in files} == set(names) and sum(map(bool, splits.values())) > 1:
            return splits[self._chosen([split for split, files in splits.items() if files], folder)]
        splits = {split: list(filter(_is_named(split), names)) for split in splits}
        own = splits.pop(self._split)
        others = [name for files in splits.values() for name in files]
        if others and not own and len(others) < len(names):
            raise BadInput(
                f"{self._setting}: {folder} holds {others[0]}, which is named as a split, but nothing that is named "
                f"'{self._split}'. List the files that are meant, or give a pattern for them."
            )
        return own if own and (others or self._split != "train") else names

    def _saved(self, folder: Path) -> Split:
        datasets = self._datasets()
        saved = Repository(self._setting, str(folder), "dataset").load(lambda _: datasets.load_from_disk(folder))
        return Split(str(folder), saved[self._chosen(list(saved), folder)] if isinstance(saved, dict) else saved)

    def _from_hub(self, name: str) -> Split:
        datasets = self._datasets()

        def load(offline: bool) -> Any:
            usual, datasets.config.HF_HUB_OFFLINE = datasets.config.HF_HUB_OFFLINE, offline
            try:
                return datasets.load_dataset(name, self._subset, split=self._split)
            finally:
                datasets.config.HF_HUB_OFFLINE = usual

        pool, size = ThreadPoolExecutor(1, "download"), 0
        loading = pool.submit(Repository(self._setting, name, "dataset").load, load)
        pool.shutdown(wait=False)
        while wait([loading], _LOOK_EVERY_S).not_done:
            if size != (size := sum(_cached_sizes(name, datasets.config.HF_DATASETS_CACHE))):
                self._on_download()
        return Split(name, loading.result())

    def _chosen(self, splits: list[str], place: Path) -> str:
        if self._split not in splits:
            key = self._setting.replace("text", "split")
            raise BadInput(f"{key}: {place} has no split '{self._split}'. {suggest(self._split, splits)}")
        return self._split

    def _datasets(self) -> Any:
        require("datasets", self._setting)
        import datasets

        datasets.disable_progress_bars()
        return datasets


def _is_named(split: str) -> Callable[[str], object]:
    """As in `test.jsonl`, `test/a.txt` or `test-00001.parquet`."""
    return re.compile(rf"(^|/)({_SPLITS.get(split, re.escape(split))})([./]|[-_]?[0-9])", re.IGNORECASE).search


def _mentions(split: str) -> Callable[[str], object]:
    return re.compile(rf"(?<![a-z])({_SPLITS.get(split, re.escape(split))})(?![a-z])", re.IGNORECASE).search


def _in_natural_order(path: Path | str) -> tuple[list[int | str], str]:
    """Puts `part-2` before `part-10`."""
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"([0-9]+)", str(path)))], str(path)


def _cached_sizes(name: str, datasets_cache: str) -> Iterator[int]:
    """Yield the sizes of the files into which a dataset is downloaded, and of those that are made from them."""
    from huggingface_hub.constants import HF_HUB_CACHE

    owner = name.partition("/")[0]
    folders = Path(HF_HUB_CACHE, f"datasets--{name.replace('/', '--')}"), *Path(datasets_cache).glob(f"{owner}*")
    with suppress(OSError):  # Files are renamed meanwhile.
        yield from (path.stat().st_size for folder in folders for path in folder.rglob("*"))
