"""Schedules and plans: what they are, how one becomes the other, whether a plan is safe, and how long it takes.

A schedule is the order in which each rank computes. Lowering makes a plan of it, by adding transfers, streams and
waits. `waits` defines what an op waits for; the verifier, the simulator, the executor and the diagnosis all use that.

It may import the plain modules of `stageward`, but neither the job file nor the planner.
"""
