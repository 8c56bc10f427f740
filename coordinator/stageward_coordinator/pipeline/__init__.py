"""The pipeline job, as one of the watchdog's kinds: all that the coordinator knows about plans.

`job` implements `JobKind`, and offers every capability: `planning` makes and keeps the plan, `state_keeping` knows
where the training state is, `sizes` shrinks and grows the job, and `remedies` reroutes it. `view`, `verdicts` and
`deadlocks` read the ranks' reports against the plan. It may import `watchdog`, and the core's `plans` and `planner`.
"""
