"""What counts as work, while a script stays on one line."""

import pytest

from stageward_worker.agent.script.activity import Usage, has_moved, has_worked

BEFORE = {1: Usage(5.0, 1000), 2: Usage(1.0, 1000)}


@pytest.mark.parametrize(
    ("change", "is_work"),
    [
        ({}, False),
        ({1: Usage(5.03, 1100)}, False),
        ({2: Usage(1.5, 1000)}, True),
        ({2: Usage(1.0, 100_000)}, True),
        ({2: Usage(1.0, 1000, is_running=True)}, False),
        ({1: Usage(5.0, 1001, bytes_printed=1)}, True),
        ({3: Usage(0.0, 0)}, True),
    ],
)
def test_polling_is_no_work_but_computing_copying_printing_and_starting_are(change, is_work):
    assert has_worked(BEFORE, BEFORE | change, seconds=1.0) == is_work


def test_a_process_that_keeps_wanting_a_processor_works_even_if_it_gets_none():
    starved = {1: Usage(5.0, 1000, is_running=True)}
    assert has_worked(starved, starved, seconds=1.0)


@pytest.mark.parametrize(("stacks", "is_moving"), [("aaaa", False), ("aabaa", False), ("aaabb", True), ("abab", True)])
def test_one_look_at_another_line_is_no_movement(stacks, is_moving):
    assert has_moved(list(stacks)) == is_moving
