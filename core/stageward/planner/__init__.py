"""Chooses how to cut a model into stages, which rank gets each stage, and the order of compute.

`cuts` balances the stages of a schedule that the user has named. `auto` rates the built-in schedules, and runs `search`
to find better ones. That goes on from the layouts of `starts`, has `list_scheduler` put each in order, and lets
`polish` shorten the best. `bounds` tells how far the result can be from the best possible.

It may import `stageward.plans`, and knows nothing of job files.
"""
