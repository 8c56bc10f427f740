"""Shows what a job would train on: the accounting of all its data, or one document as the model gets it."""

from itertools import groupby
from typing import Literal, NamedTuple

from stageward.errors import BadInput
from stageward.spec.finetuning import USUAL_LENGTH
from stageward.spec.job import Job
from stageward_worker.workloads.huggingface.model.pretrained import Pretrained
from stageward_worker.workloads.huggingface.text.account import Account
from stageward_worker.workloads.huggingface.text.data import find_data
from stageward_worker.workloads.huggingface.text.documents import Documents
from stageward_worker.workloads.huggingface.text.encoding import Encoded, encode
from stageward_worker.workloads.huggingface.workload import read_data

Part = Literal["context", "counted", "cut_off"]


class TokenRun(NamedTuple):
    """Consecutive tokens that all count in the loss, or are all only context, or are all cut off."""

    part: Part
    text: str
    tokens: list[int]


def accounts_of(job: Job) -> tuple[list[Account], list[str]]:
    """Read all the data as the job would, and refuse what it would. Return the accounts, and any warnings."""
    data = read_data(job, Pretrained(job))
    return [part.account for part in data.parts], data.warnings


def preview(job: Job, number: int) -> list[TokenRun]:
    """Return a document, counted from 1, as the model gets it. Of a long text, this gives only the first example."""
    model = Pretrained(job)
    document = _read_document(job, model, number)
    model.make_room_for(max(document.tokens))
    is_text = document.counted is None
    length = model.args.sequence_length or (USUAL_LENGTH if is_text else len(document.tokens))
    shown = document.tokens[: length + 1] if is_text else document.tokens
    runs = []
    for part, places in groupby(range(len(shown)), key=lambda place: _part_of(document, place, length)):
        tokens = [shown[place] for place in places]
        text = model.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
        runs.append(TokenRun(part, text, tokens))
    return runs


def _read_document(job: Job, model: Pretrained, number: int) -> Encoded:
    """Return the tokens of a document's first passage."""
    training = find_data(job, model.args, model.hub, model.tokenizer)[0]
    passages = Documents(training.sources, training.reading, model.tokenizer).passages()
    skipped = 0
    for passage in passages:
        if skipped == number - 1:
            return next(encode([passage], model.tokenizer))
        if passage.is_last:
            skipped += 1
    raise BadInput(f"--row: the text has only {skipped:,} rows.")


def _part_of(document: Encoded, place: int, sequence_length: int) -> Part:
    if place > sequence_length:
        return "cut_off"
    if place == 0:  # The first token is nobody's target.
        return "context"
    if document.counted is None or document.counted[place]:
        return "counted"
    return "context"
