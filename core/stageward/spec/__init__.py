"""The job files of both kinds: their schemas, `--set`, the files that they name, and the sizes to which a job may shrink.

It may import `plans`, since a job names a schedule and a stream policy, but not the `planner`.
"""
