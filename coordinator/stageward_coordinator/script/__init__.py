"""A plain script, as the watchdog's `JobKind`: all that the coordinator knows about `torch.distributed`.

A script has no plan, so its `view` finds out who waits for whom from the ops that the ranks report. `endings`,
`mismatches` and `hangs` are the rules, `verdicts` puts them in order, and `explanations` has their words. It may import
`jobs` and `diagnosis`, and nothing of plans.
"""
