import pytest

from benchmarks.torch_schedules import BUILT_IN, as_csv, torch_schedule
from stageward.errors import BadInput
from stageward.plans.builtin_schedules import make_schedule
from stageward.plans.lowering import Routing, lower
from stageward.plans.schedule_csv import parse_schedule_csv
from stageward.plans.verifier import verify

CLEAN = "0F0,0F1,,0B0,0B1\n,1F0,(1F1;1B0)OVERLAP_F_B,1I1,1W1\n"


@pytest.mark.parametrize(("name", "chunks"), BUILT_IN)
def test_both_forms_of_what_torch_generates_are_read(name, chunks):
    theirs = torch_schedule(name, 4, 8, chunks)
    with_transfers = as_csv(theirs.pipeline_order_with_comms)
    assert b"SEND_F" in with_transfers
    assert b"UNSHARD" in with_transfers
    schedule = parse_schedule_csv(as_csv(theirs.pipeline_order))
    assert parse_schedule_csv(with_transfers).ranks == schedule.ranks
    assert (schedule.stages, schedule.microbatches) == (4 * chunks, 8)
    assert verify(lower(schedule, Routing())).verdict == "safe"


@pytest.mark.parametrize(("ours", "theirs"), [("zbv", "ScheduleZBVZeroBubble"), ("dualpipev", "ScheduleDualPipeV")])
def test_the_v_schedules_are_the_published_ones(ours, theirs):
    order = parse_schedule_csv(as_csv(torch_schedule(theirs, 4, 10, 2).pipeline_order))
    assert make_schedule(ours, 4, 10).ranks == order.ranks


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ";"),
        "sep=;\n" + CLEAN.replace(",", ";").replace("(", '"(').replace("_F_B", '_F_B"'),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , ").lower(),
        "\n,,,\n" + CLEAN.replace("\n", ",,\n\n"),
    ],
)
def test_it_reads_the_same_as_a_spreadsheet_saves_it(text):
    assert [list(map(str, ops)) for ops in parse_schedule_csv(text.encode()).ranks] == [
        ["0F0", "0F1", "0B0", "0B1"],
        ["1F0", "1F1", "1B0", "1I1", "1W1"],
    ]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (CLEAN.replace("1I1", "1I1junk").encode(), "row 2, column 4: '1I1junk' is not an op"),
        (CLEAN.replace("0B1", "0B0").encode(), "row 1, column 5: 0B0 appears twice"),
        (CLEAN.replace(",,", ",0SEND_F0,").encode(), "0SEND_F1 is missing from rank 0"),
        (CLEAN.encode("utf-16"), "Save it as CSV UTF-8"),
        (b"", "no ranks"),
    ],
)
def test_a_bad_cell_is_named(data, cause):
    with pytest.raises(BadInput, match=cause):
        parse_schedule_csv(data)
