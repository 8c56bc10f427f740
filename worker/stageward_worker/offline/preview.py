"""Shows what a job would train on: the accounting of all its data, or one document as the model gets it."""

from itertools import groupby, islice
from typing import Literal, NamedTuple

from stageward.errors import BadInput
from stageward.spec.finetuning import USUAL_LENGTH
from stageward.spec.job import Job
from stageward_worker.workloads.huggingface.model.pretrained import Pretrained
from stageward_worker.workloads.huggingface.text.account import Account
from stageward_worker.workloads.huggingface.text.data import find_data
from stageward_worker.workloads.huggingface.text.documents import Documents
from stageward_worker.workloads.huggingface.text.encoding import encode
from stageward_worker.workloads.huggingface.workload import read_data


class TokenRun(NamedTuple):
    """Tokens in a row that have the same part in training."""

    part: Literal["context", "counted", "cut_off"]
    text: str
    tokens: list[int]


def accounts_of(job: Job) -> tuple[list[Account], list[str]]:
    """Read all the data as the job would, and refuse what it would. Return the accounts, and any warnings."""
    data = read_data(job, Pretrained(job))
    return [part.account for part in data.parts], data.warnings


def preview(job: Job, number: int) -> list[TokenRun]:
    """`number` counts documents from 1. Of a long text, this gives only the first example."""
    model = Pretrained(job)
    sources, reading, _ = find_data(job, model.args, model.hub, model.tokenizer)[0]
    passages = Documents(sources, reading, model.tokenizer).passages()
    for done in range(1, number):
        if not any(passage.is_last for passage in passages):
            raise BadInput(f"--row: the text has only {done - 1:,} rows.")
    if not (found := next(encode(islice(passages, 1), model.tokenizer), None)):
        raise BadInput(f"--row: the text has only {number - 1:,} rows.")
    model.make_room_for(max(found.tokens))
    last = model.args.sequence_length or (USUAL_LENGTH if found.counted is None else len(found.tokens))

    def part_of(place: int) -> Literal["context", "counted", "cut_off"]:
        if place > last:
            return "cut_off"
        return "counted" if place and (found.counted is None or found.counted[place]) else "context"

    places = range(len(found.tokens[: last + 1] if found.counted is None else found.tokens))
    runs = [(part, [found.tokens[place] for place in run]) for part, run in groupby(places, part_of)]
    return [TokenRun(part, model.tokenizer.decode(ids, clean_up_tokenization_spaces=False), ids) for part, ids in runs]
