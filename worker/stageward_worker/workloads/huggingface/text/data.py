"""A job's `text` and `eval_text` together: their examples, the length that fits them, and their accounting."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy

from stageward.errors import BadInput
from stageward.spec.checks import Check
from stageward.spec.finetuning import USUAL_LENGTH, Arguments
from stageward.spec.job import Job
from stageward_proto.phases import Phase
from stageward_worker.workloads.huggingface.hub import Hub
from stageward_worker.workloads.huggingface.text.account import Account
from stageward_worker.workloads.huggingface.text.batches import Examples, last_held_out
from stageward_worker.workloads.huggingface.text.chat import prints_the_day
from stageward_worker.workloads.huggingface.text.documents import Reading
from stageward_worker.workloads.huggingface.text.overlap import rows_in_both
from stageward_worker.workloads.huggingface.text.sources import Finder, Source
from stageward_worker.workloads.huggingface.text.splits import ALL
from stageward_worker.workloads.huggingface.text.tokens import Corpus, load_corpus


class Found(NamedTuple):
    """The sources of one setting, how to read them, and the files that are left out of them."""

    sources: list[Source]
    reading: Reading
    left_out: dict[str, str]


def find_data(job: Job, args: Arguments, hub: Hub, tokenizer: Any) -> list[Found]:
    """Return what is under `text`, and then what is under `eval_text` if that is given."""
    day = hub.first_day() if prints_the_day(tokenizer) else None

    def find(key: str, split: str, held_out: list[Source]) -> Found:
        setting = f"workload.args.{key}"
        finder = Finder(setting, args.subset, split, hub, held_out)
        sources = finder.find(getattr(args, key))
        reading = Reading(setting, not args.packing, args.named_columns, Check.TEXT in job.waive, day=day)
        if key == "text" and args.subset and not finder.has_subset:
            raise BadInput(f"workload.args.subset: nothing under 'text' has a subset '{args.subset}'. Leave it out.")
        if key == "text" and split != ALL:
            reading = replace(reading, split=split, needs_split=split != "train" and not finder.has_split)
        return Found(sources, reading, finder.left_out)

    if not args.eval_text:
        return [find("text", args.split, [])]
    for_eval = find("eval_text", args.eval_split, [])
    return [find("text", args.split, for_eval.sources), for_eval]


@dataclass(frozen=True)
class Portion:
    """The data of one setting."""

    corpus: Corpus
    examples: Examples
    account: Account


class Data:
    """Reads all that a job names. `limit` is the model's on a row's length."""

    def __init__(self, job: Job, args: Arguments, hub: Hub, tokenizer: Any, limit: int | None) -> None:
        earlier_length = hub.start.position.get("length")
        on_progress = partial(hub.start.tell, Phase.TOKENISING)
        self._job = job
        self._args = args
        found = find_data(job, args, hub, tokenizer)
        corpora = [load_corpus(each.sources, each.reading, tokenizer, on_progress) for each in found]
        if args.eval_text and not hub.start.position and (rows := rows_in_both(*corpora)):
            job.refuse(
                Check.OVERLAP,
                f"workload.args.eval_text: {len(rows):,} of its rows, first row {rows[0]:,}, are under text too, so "
                "they would be trained on though they are held out. Take them out of one.",
            )
        self.length: int = args.sequence_length or earlier_length or _fitting_length(corpora, limit)
        self._is_continued = self.length == earlier_length
        self.warnings: list[str] = []
        self.parts = [self._part(each, corpus) for each, corpus in zip(found, corpora, strict=True)]
        self.largest_token = max(corpus.largest_token for corpus in corpora)

    @property
    def training(self) -> Portion:
        return self.parts[0]

    @property
    def held_out(self) -> Examples | None:
        return self.parts[1].examples if self._args.eval_text else None

    def _part(self, found: Found, corpus: Corpus) -> Portion:
        examples = Examples(corpus, self.length, packed=self._args.packing)
        lengths = numpy.diff(corpus.ends, prepend=0)
        account = Account(
            setting=found.reading.setting,
            files=corpus.counts.files,
            files_left_out=found.left_out,
            rows=len(lengths),
            rows_left_out=corpus.counts.left_out,
            layouts=corpus.counts.layouts,
            unused_columns=list(corpus.counts.unused_columns),
            tokens=len(corpus.tokens),
            counted_tokens=examples.counted_tokens(),
            shortest=int(lengths.min()),
            median=int(numpy.median(lengths)),
            longest=int(lengths.max()),
            sequence_length=self.length,
            rows_cut_off=examples.cut_off,
            examples=len(examples),
        )
        if examples.cut_off:
            self._allow_for_cut(corpus, examples, account)
        if not len(examples):
            raise BadInput(f"{account.setting}: the text has no two tokens in a row to learn from. Give more.")
        if not self._args.eval_text:
            account = replace(account, held_out=last_held_out(self._job, len(examples), self._args.microbatch_size))
        return Portion(corpus, examples, account)

    def _allow_for_cut(self, corpus: Corpus, examples: Examples, account: Account) -> None:
        """A length that the job gives may cut some answers off. A job that resumes keeps whatever its length did."""
        sentences = [
            f"{account.setting}: {examples.cut_off:,} of {corpus.conversations:,} conversations have an answer that is "
            f"cut off at the sequence_length of {self.length:,}."
        ]
        if examples.left_out:
            sentences.append(f"Of those, {examples.left_out:,} have none left, and are left out.")
        if self._is_continued:
            sentences.append("That is the checkpoint's length. A new job without one keeps them whole.")
        else:
            sentences.append(f"To keep them whole, raise it to {int(corpus.answers.max()):,}, or leave it out.")
        loses_most = 2 * examples.cut_off > corpus.conversations
        loses_most |= 2 * account.counted_tokens < int(numpy.count_nonzero(corpus.counted))
        if not len(examples) or (loses_most and not self._is_continued):
            raise BadInput(" ".join(sentences))
        self.warnings.append(" ".join(sentences))


def _fitting_length(corpora: list[Corpus], limit: int | None) -> int:
    """Return the length at which every answer is whole. A text is cut into stretches, so it fits any."""
    needed = max(int(corpus.answers.max()) for corpus in corpora)
    if limit and needed > limit:
        too_long = sum(int((corpus.answers[:, 1] > limit).sum()) for corpus in corpora)
        raise BadInput(
            f"workload.args.text: {too_long:,} of the conversations are longer than the {limit:,} tokens that the "
            f"model takes, and the longest has {needed:,}. Shorten or remove them, or set 'sequence_length: {limit}' "
            "to cut them off."
        )
    return max(needed, min(USUAL_LENGTH, limit or USUAL_LENGTH))
