"""Chooses how to cut a model into stages, which rank gets each stage, and the order of compute.

`cuts` balances the stages of a schedule that the user has named. `auto` rates the built-in schedules, and runs `search`
to find better ones, which `list_scheduler` puts in order.

It may import `stageward.plans`, and knows nothing of job files.
"""
