from stageward_coordinator.watchdog.jobs.history import MAX_LINES, MAX_STEPS, History


def test_logs_and_history_are_bounded():
    history = History()
    history.add_lines((0, str(number)) for number in range(2 * MAX_LINES))
    for step in range(1, 20_001):
        history.add_step({"step": step})
    steps = [line["step"] for line in history.steps]
    assert (len(history.lines), history.lines[-1].number) == (MAX_LINES, 2 * MAX_LINES)
    assert (len(steps) <= MAX_STEPS, steps[0], steps[-1000:]) == (True, 1, list(range(19_001, 20_001)))
