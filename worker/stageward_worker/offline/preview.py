"""Shows one document of a job's text as the model gets it, without tokenising the rest."""

from itertools import groupby, islice
from typing import Literal, NamedTuple

from stageward.errors import BadInput
from stageward.job import Job
from stageward_worker.workloads.huggingface.model.pretrained import Pretrained
from stageward_worker.workloads.huggingface.text.documents import Documents
from stageward_worker.workloads.huggingface.text.encoding import encode
from stageward_worker.workloads.huggingface.workload import find_text


class TokenRun(NamedTuple):
    """Tokens in a row that have the same part in training."""

    part: Literal["context", "counted", "cut_off"]
    text: str
    tokens: list[int]


def preview(job: Job, number: int) -> list[TokenRun]:
    """`number` counts documents from 1. Of a long text, this gives only the first example."""
    model = Pretrained(job)
    sources, reading, warnings = find_text(job, model.args, "text")
    passages = Documents(sources, reading, model.tokenizer).passages()
    for done in range(1, number):
        if not any(passage.is_last for passage in passages):
            raise BadInput(" ".join([f"--row: the text has only {done - 1:,} rows.", *warnings]))
    if not (found := next(encode(islice(passages, 1), model.tokenizer), None)):
        raise BadInput(" ".join([f"--row: the text has only {number - 1:,} rows.", *warnings]))
    last = model.args.sequence_length

    def part_of(place: int) -> Literal["context", "counted", "cut_off"]:
        if place > last:
            return "cut_off"
        return "counted" if place and (found.counted is None or found.counted[place]) else "context"

    places = range(len(found.tokens[: last + 1] if found.counted is None else found.tokens))
    runs = [(part, [found.tokens[place] for place in run]) for part, run in groupby(places, part_of)]
    return [TokenRun(part, model.tokenizer.decode(ids, clean_up_tokenization_spaces=False), ids) for part, ids in runs]
