"""A plain script, as one of the watchdog's kinds: all that the coordinator knows about `torch.distributed`.

A script has no plan, so its `view` finds out who waits for whom from the ops that the ranks report. `endings`,
`mismatches` and `hangs` find what is proved, and `time_outs` what has outlasted a process group's time-out. All else is
among the `suspicions`, which are alerts unless the user has set a limit. `verdicts` puts the rules in order, and
`explanations` has their words. It may import `watchdog`, and nothing of plans.
"""
