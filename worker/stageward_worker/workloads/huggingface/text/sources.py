"""Finds what the entries of `text` stand for: files, the files of folders and patterns, and datasets."""

import glob
import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from stageward.errors import BadInput
from stageward.schema import suggest
from stageward.spec.finetuning import may_be_on_hub
from stageward.wording import first_few
from stageward_worker.workloads.huggingface.hub import Hub
from stageward_worker.workloads.huggingface.text.rows import PLAIN, SUFFIXES, datasets_library, format_of
from stageward_worker.workloads.huggingface.text.splits import (
    ALL,
    files_of_split,
    split_key,
    splits_named_in,
    usual_name,
)

_CARD_WITH_CONFIGS = re.compile(rb"\W*?---\s(?:(?!\n---).)*?^configs:", re.DOTALL | re.MULTILINE)
_NO_DATA = re.compile(
    r"(readme|licen[sc]e|dataset_infos?)(\..*)?|.*\.(py|pyc|ipynb|sh|ya?ml|toml|lock|md5|sha256)", re.IGNORECASE
)


class Split(NamedTuple):
    """One split of a dataset, which the `datasets` library has on disk."""

    name: str
    rows: Any


Source = Path | Split


def name_of(source: Source) -> str:
    return source.name if isinstance(source, Split) else str(source)


def size_of(source: Source) -> int:
    """Return the size in bytes."""
    return int(source.rows.data.nbytes) if isinstance(source, Split) else source.stat().st_size


def stamp_of(source: Source) -> tuple[object, ...]:
    """Return something that changes whenever the source does."""
    if isinstance(source, Split):
        return source.name, source.rows._fingerprint
    return str(source), source.stat().st_size, source.stat().st_mtime_ns


class SourceFinder:
    """Looks for the sources of one setting, `text` or `eval_text`. None of those that are `held_out` is among them."""

    def __init__(
        self, setting: str, subset: str | None, split: str, hub: Hub, held_out: Collection[Source] = ()
    ) -> None:
        self._setting = setting
        self._subset = subset
        self._split = split
        self._hub = hub
        self._held_out = set(map(_identity_of, held_out))
        self.left_out: dict[str, str] = {}
        """The files and splits that have been passed over, each with its cause."""
        self.has_subset = False
        """Whether `subset` has chosen anything."""
        self.has_split = False
        """Whether `split` has chosen anything, or is in a file's name."""

    def find(self, entries: Sequence[str]) -> list[Source]:
        sources: list[Source] = []
        for entry in entries:
            sources += self._sources_of(entry)
        for source in sources:
            if _identity_of(source) in self._held_out:
                raise BadInput(
                    f"{self._setting}: {name_of(source)} is under eval_text too, so it would be trained on though it "
                    "is held out. Take it out of one, or leave eval_text out to hold the last examples out."
                )
            self.left_out.pop(name_of(source), None)
            is_named = usual_name(self._split) in splits_named_in(name_of(source), self._split)
            if is_named or isinstance(source, Split):
                self.has_split = True
        return sources

    def _sources_of(self, entry: str) -> Sequence[Source]:
        path = Path(entry).absolute()
        if os.path.isfile(path):
            return [path]
        if os.path.isdir(path):
            is_saved = any((path / name).is_file() for name in ("dataset_dict.json", "state.json"))
            return [self._saved_dataset(path)] if is_saved else self._files_in(path)
        if may_be_on_hub(entry):
            return [self._from_hub(entry)]
        return self._files_matching(path)

    def _files_matching(self, path: Path) -> list[Path]:
        # The pattern starts below the deepest folder that exists, whose own name may hold `[` or `*`.
        root = next(filter(os.path.isdir, path.parents))
        pattern = str(path.relative_to(root))
        names = _names_in(root, pattern)
        if not names:
            what = "no file matches" if glob.has_magic(pattern) else "there is no file"
            raise BadInput(f"{self._setting}: {what} {path}. Relative paths start at the job file's folder.")
        if splits_named_in(pattern, self._split):  # The pattern itself has chosen.
            return [root / name for name in self._not_held_out(root, names)]
        return self._choose_split(root, names, str(path))

    def _files_in(self, folder: Path) -> list[Path]:
        declared = self._files_on_card(folder)
        if declared:
            return declared
        if self._subset and (folder / self._subset).is_dir():
            self.has_subset = True
            folder /= self._subset
        names = _names_in(folder, "**")
        data = [name for name in names if not _NO_DATA.fullmatch(Path(name).name)]
        self._leave_out(folder, names, data, "it is no data")
        if not data:
            raise BadInput(f"{self._setting}: the folder {folder} has no file that ends in {', '.join(SUFFIXES)}.")
        files = self._choose_split(folder, data, str(folder))
        cure = "List the files that are meant, or give a pattern for them."
        unknown = [file.name for file in files if format_of(file) not in SUFFIXES]
        if unknown:
            raise BadInput(f"{self._setting}: {folder} holds {first_few(unknown)}, of no known format. {cure}")
        plain = [file.name for file in files if format_of(file) in PLAIN]
        if 0 < len(plain) < len(files):
            raise BadInput(f"{self._setting}: beside files of rows, {folder} holds the text {first_few(plain)}. {cure}")
        return files

    def _files_on_card(self, folder: Path) -> list[Path]:
        """Return the files that the folder's dataset card, its README, lists for the subset and the split, if any."""
        card = folder / "README.md"
        if not (card.is_file() and _CARD_WITH_CONFIGS.match(card.read_bytes())):
            return []
        try:
            splits = datasets_library(self._setting).load_dataset_builder(str(folder), self._subset).config.data_files
        except (ValueError, OSError, yaml.YAMLError) as error:
            raise BadInput(f"{self._setting}: {card}: {error} Set workload.args.subset, or list the files.") from None
        if self._split not in (*splits, ALL):
            known = suggest(self._split, list(map(str, splits)))
            raise BadInput(f"{split_key(self._setting)}: {card} has no split '{self._split}'. {known}")
        self.has_subset = True
        self.has_split = True
        listed = []
        for split, files in splits.items():
            if self._split in (split, ALL):
                listed += [os.path.relpath(file, folder.resolve()) for file in files]
        taken = self._not_held_out(folder, listed)
        others = [name for name in _names_in(folder, "**") if str(folder / name) not in self.left_out]
        self._leave_out(folder, others, taken, f"README.md does not list it under the split '{self._split}'")
        return [folder / name for name in taken]

    def _choose_split(self, root: Path, names: list[str], place: str) -> list[Path]:
        names = self._not_held_out(root, names)
        taken = files_of_split(names, self._split, self._setting, place)
        self._leave_out(root, names, taken, f"it is not of the split '{self._split}'")
        return [root / name for name in taken]

    def _not_held_out(self, root: Path, names: list[str]) -> list[str]:
        """Return the names that are not under `eval_text`. If all are, return them all, for `find` to refuse."""
        taken = [name for name in names if _identity_of(root / name) not in self._held_out]
        if not taken:
            return names
        self._leave_out(root, names, taken, "it is under eval_text")
        return taken

    def _leave_out(self, root: Path, names: list[str], taken: list[str], cause: str) -> None:
        """Note the cause for each of the `names` that is not `taken`."""
        for name in sorted(set(names) - set(taken)):
            self.left_out[str(root / name)] = cause

    def _saved_dataset(self, folder: Path) -> Split:
        """Open a folder that `save_to_disk` has written."""
        datasets = datasets_library(self._setting)
        repository = self._hub.repository(self._setting, str(folder), "dataset")
        saved = repository.load(lambda offline: datasets.load_from_disk(folder))
        if not isinstance(saved, dict):
            return Split(str(folder), saved)
        if self._split not in saved:
            key = split_key(self._setting)
            raise BadInput(f"{key}: {folder} has no split '{self._split}'. {suggest(self._split, list(saved))}")
        self._leave_out(folder, list(saved), [self._split], f"it is not the split '{self._split}'")
        return Split(str(folder), saved[self._split])

    def _from_hub(self, name: str) -> Split:
        datasets = datasets_library(self._setting)
        repository = self._hub.repository(self._setting, name, "dataset")
        self.has_subset = True

        def load(offline: bool) -> Any:
            was_offline = datasets.config.HF_HUB_OFFLINE
            datasets.config.HF_HUB_OFFLINE = offline
            try:
                revision = None if offline else repository.commit
                return datasets.load_dataset(name, self._subset, split=self._split, revision=revision)
            finally:
                datasets.config.HF_HUB_OFFLINE = was_offline

        arrow_cache = Path(datasets.config.HF_DATASETS_CACHE, name.replace("/", "___").lower())
        return Split(name, repository.download(load, also_watched=arrow_cache))


def _identity_of(source: Source) -> object:
    """Return something that is equal for two names of one file or dataset."""
    return stamp_of(source) if isinstance(source, Split) else source.resolve()


def _names_in(root: Path, pattern: str) -> list[str]:
    names = glob.glob(pattern, root_dir=root, recursive=True)
    return sorted((name for name in names if (root / name).is_file()), key=_in_natural_order)


def _in_natural_order(name: str) -> tuple[list[int | str], str]:
    """Return a sort key that puts `part-2` before `part-10`."""
    parts = re.split(r"([0-9]+)", name)  # Every second part is a number.
    key = [int(part) if index % 2 else part for index, part in enumerate(parts)]
    return key, name
