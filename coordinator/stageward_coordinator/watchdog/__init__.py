"""The watchdog: it places ranks, hears heartbeats, reads stacks, records incidents and restarts ranks.

    jobs         the life of any job: its state machine, its placement and its record
    diagnosis    the rules that name the rank at fault
    nodes        the agents, and what each should run
    alerts       who is told
    deadlines    how long anything may take

It never asks which kind a job is of. All that differs between kinds reaches it through `jobs.kind`.
"""
