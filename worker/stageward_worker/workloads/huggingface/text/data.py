"""Reads a job's `text` and `eval_text`, chooses the sequence length, and gives their examples and their accounting."""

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
from stageward_worker.workloads.huggingface.text.batches import Examples, count_held_out
from stageward_worker.workloads.huggingface.text.chat import prints_the_day
from stageward_worker.workloads.huggingface.text.documents import Reading
from stageward_worker.workloads.huggingface.text.overlap import rows_in_both
from stageward_worker.workloads.huggingface.text.sources import Source, SourceFinder
from stageward_worker.workloads.huggingface.text.splits import ALL
from stageward_worker.workloads.huggingface.text.tokens import Corpus, load_corpus

_TEXT = "workload.args.text"
_EVAL_TEXT = "workload.args.eval_text"


class FoundSources(NamedTuple):
    """The sources of one setting, how to read them, and the files that are left out of them."""

    sources: list[Source]
    reading: Reading
    left_out: dict[str, str]


def find_data(job: Job, args: Arguments, hub: Hub, tokenizer: Any) -> list[FoundSources]:
    """Return the sources of `text`, and then those of `eval_text` if that is given."""
    day = hub.first_day() if prints_the_day(tokenizer) else None
    reading_of = partial(
        Reading, by_line=not args.packing, columns=args.named_columns, trusts_text=Check.TEXT in job.waive, day=day
    )

    for_eval = None
    if args.eval_text:
        finder = SourceFinder(_EVAL_TEXT, args.subset, args.eval_split, hub)
        for_eval = FoundSources(finder.find(args.eval_text), reading_of(_EVAL_TEXT), finder.left_out)

    held_out = for_eval.sources if for_eval else []
    finder = SourceFinder(_TEXT, args.subset, args.split, hub, held_out)
    sources = finder.find(args.text)
    if args.subset and not finder.has_subset:
        raise BadInput(f"workload.args.subset: nothing under 'text' has a subset '{args.subset}'. Leave it out.")
    reading = reading_of(_TEXT)
    if args.split != ALL:
        reading = replace(reading, split=args.split, needs_split=args.split != "train" and not finder.has_split)
    for_training = FoundSources(sources, reading, finder.left_out)
    return [for_training, for_eval] if for_eval else [for_training]


@dataclass(frozen=True)
class DataPart:
    """The data of one setting, `text` or `eval_text`."""

    corpus: Corpus
    examples: Examples
    account: Account


class TextData:
    """All the data that a job names, tokenised and cut into examples. `max_length` is the most that the model takes."""

    def __init__(self, job: Job, args: Arguments, hub: Hub, tokenizer: Any, max_length: int | None) -> None:
        self._job = job
        self._args = args
        on_progress = partial(hub.start.tell, Phase.TOKENISING)
        settings = find_data(job, args, hub, tokenizer)
        corpora = [load_corpus(found.sources, found.reading, tokenizer, on_progress) for found in settings]
        is_resumed = bool(hub.start.position)
        if args.eval_text and not is_resumed:
            self._refuse_overlap(*corpora)
        checkpoint_length = hub.start.position.get("length")
        self.length: int = args.sequence_length or checkpoint_length or _fitting_length(corpora, max_length)
        self._has_checkpoint_length = self.length == checkpoint_length
        self.warnings: list[str] = []
        self.parts = [self._make_part(found, corpus) for found, corpus in zip(settings, corpora, strict=True)]
        self.largest_token = max(corpus.largest_token for corpus in corpora)

    @property
    def training(self) -> DataPart:
        return self.parts[0]

    @property
    def held_out(self) -> Examples | None:
        """The examples of `eval_text`, if that is given."""
        return self.parts[1].examples if self._args.eval_text else None

    def _refuse_overlap(self, training: Corpus, held_out: Corpus) -> None:
        rows = rows_in_both(training, held_out)
        if rows:
            self._job.refuse(
                Check.OVERLAP,
                f"workload.args.eval_text: {len(rows):,} of its rows, first row {rows[0]:,}, are under text too, so "
                "they would be trained on though they are held out. Take them out of one.",
            )

    def _make_part(self, found: FoundSources, corpus: Corpus) -> DataPart:
        examples = Examples(corpus, self.length, packed=self._args.packing)
        lengths = corpus.lengths()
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
            self._report_cut_off(corpus, examples, account)
        if not len(examples):
            raise BadInput(f"{account.setting}: the text has no two tokens in a row to learn from. Give more.")
        if not self._args.eval_text:
            account = replace(account, held_out=count_held_out(self._job, len(examples), self._args.microbatch_size))
        return DataPart(corpus, examples, account)

    def _report_cut_off(self, corpus: Corpus, examples: Examples, account: Account) -> None:
        """Warn that answers are cut off. Refuse if most are, unless the job resumes at its checkpoint's length."""
        sentences = [
            f"{account.setting}: {examples.cut_off:,} of {corpus.conversations:,} conversations have an answer that is "
            f"cut off at the sequence_length of {self.length:,}."
        ]
        if examples.left_out:
            sentences.append(f"Of those, {examples.left_out:,} have none left, and are left out.")
        if self._has_checkpoint_length:
            sentences.append("That is the checkpoint's length. A new job without one keeps them whole.")
        else:
            sentences.append(f"To keep them whole, raise it to {int(corpus.answers.max()):,}, or leave it out.")
        message = " ".join(sentences)
        cuts_most_rows = 2 * examples.cut_off > corpus.conversations
        loses_most_tokens = 2 * account.counted_tokens < int(numpy.count_nonzero(corpus.counted))
        loses_too_much = (cuts_most_rows or loses_most_tokens) and not self._has_checkpoint_length
        if loses_too_much or not len(examples):
            raise BadInput(message)
        self.warnings.append(message)


def _fitting_length(corpora: list[Corpus], max_length: int | None) -> int:
    """Return a sequence length at which every answer is whole. Plain text is cut into segments, so it fits any."""
    needed = max(int(corpus.answers.max()) for corpus in corpora)
    if not max_length:
        return max(needed, USUAL_LENGTH)
    if needed > max_length:
        too_long = sum(numpy.count_nonzero(corpus.answers[:, 1] > max_length) for corpus in corpora)
        raise BadInput(
            f"workload.args.text: {too_long:,} of the conversations are longer than the {max_length:,} tokens that the "
            f"model takes, and the longest has {needed:,}. Shorten or remove them, or set "
            f"'sequence_length: {max_length}' to cut them off."
        )
    return max(needed, min(USUAL_LENGTH, max_length))
