"""Tells from their names which files belong to a split, by the words that the `datasets` library goes by."""

import re
from collections.abc import Sequence
from functools import cache

from stageward.errors import BadInput
from stageward.schema import suggest

ALL = "all"
"""The split that has every file and every row, as it has in the `datasets` library."""
_HELD_OUT = ["tests", "evals", "holdout", "hold[-_ ]out", "heldout", "held[-_ ]out", "unseen"]
_SHARD = re.compile(r"([^/]+)-[0-9]{5}-of-[0-9]{5}")
"""How the hub names the files of a split."""


def splits_named_in(name: str, own: str) -> set[str]:
    """Return the splits of which a name has a word, as `chats_test.jsonl` and `testSet/a.csv` have."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    found = set()
    for split, words in reversed(_words(own).items()):  # `own` comes first, as `train_sft` is not `train` as well.
        spaced, times = re.subn(rf"(?<![a-z])({words})(set|data)?(?![a-z])", " ", spaced, flags=re.IGNORECASE)
        found |= {split} if times else set()
    return found


def usual_name(split: str) -> str:
    """Return `validation` for `dev`, and so on. Any other split keeps its name."""
    return next(name for name, words in _words(split).items() if re.fullmatch(words, split, re.IGNORECASE))


def split_key(setting: str) -> str:
    """Return the key that chooses the split of `text` or of `eval_text`."""
    return setting.replace("text", "split")


def files_of_split(names: Sequence[str], split: str, setting: str, place: str) -> list[str]:
    """Return those files of a folder or a pattern that belong to the split. Refuse if their names leave that open."""
    if split == ALL:
        return list(names)
    own = usual_name(split)
    named = {name: splits_named_in(name, split) for name in names}
    taken = [name for name in names if named[name] == {own}]
    others = [name for name in names if named[name] - {own}]
    unnamed = [name for name in names if not named[name]]
    if len(kinds := sorted({shard[1] for name in taken if (shard := _SHARD.search(name))})) > 1:
        raise BadInput(f"{setting}: {place} has the splits {', '.join(kinds)}. Set {split_key(setting)} to one.")
    if not others:
        return taken if taken and own != "train" else list(names)
    is_clear = all(len(named[name]) == 1 for name in others)
    if taken and is_clear and (not unnamed or all(_has_only_its_splits_name(name, own) for name in taken)):
        return taken
    found = sorted(set().union(*named.values()))
    if is_clear and not unnamed and own != "train" and len(found) == 1 and found != ["train"]:
        return others  # Whatever they are called, they are held out.
    if is_clear and not unnamed:
        raise BadInput(
            f"{setting}: {place} has no split '{split}'. It holds {others[0]}. {suggest(split, found)} "
            f"Set {split_key(setting)}, or list the files that are meant."
        )
    raise BadInput(
        f"{setting}: {place} holds {others[0]}, which is named as a split, so it is not clear which files make up "
        f"'{split}'. List the files that are meant, or give a pattern for them. To evaluate on the others, name them "
        "under eval_text. If none is held out, set 'split: all'."
    )


def _has_only_its_splits_name(name: str, split: str) -> bool:
    """As `test.jsonl`, `test/a.txt` and `test-00001.parquet` have."""
    return bool(re.search(rf"(^|/)({_words(split)[split]})([./]|[-_]?[0-9])", name, re.IGNORECASE))


@cache
def _words(own: str) -> dict[str, str]:
    """Return a pattern of the words for each of the usual splits, and for `own` if that is none of them."""
    from datasets.data_files import SPLIT_KEYWORDS

    words = {str(split): "|".join(each) for split, each in SPLIT_KEYWORDS.items()}
    words["test"] = "|".join([words["test"], *_HELD_OUT])
    is_usual = any(re.fullmatch(pattern, own, re.IGNORECASE) for pattern in words.values())
    return words if is_usual else words | {own: re.escape(own)}
