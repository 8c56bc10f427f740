"""The job files of both kinds: their schemas, `--set`, the files that they name, and the sizes a job may shrink to.

It may import `plans`, since a job names a schedule and a stream policy, but not the `planner`.
"""
