"""Chooses how to cut a model into stages, which rank gets each stage, and the order of compute.

`choice` is the way in for a job. `cuts` balances the stages of a schedule that the user has named. `auto` rates the
built-in schedules, and runs `search` to find better ones. That begins with the layouts of `starts`, varies them with
`neighbours`, has `list_scheduler` put each in order, and lets `polish` shorten the best. `bounds` tells how far the
result can be from the best possible, with `supply_bound` for few micro-batches and `placement_bound` for a small model.
`memory` estimates each rank's needs.

`limits` fits a schedule into a memory limit. `savings` changes the plan of a job that has run out of memory all the
same, for which `in_flight` reorders its ops.

It may import `stageward.plans`. Only `choice` and `memory` know of job files.
"""
