"""The pipeline job, as the watchdog's `JobKind`: all that the coordinator knows about plans.

It makes the job's plan, reads reports against that plan to find deadlocks and stuck transfers, and offers a reroute as
a remedy. It may import `jobs`, `diagnosis` and `nodes`, and the core's `plans` and `planner`.
"""
