"""What a job trains: the contract that a user's class has to meet, and the workloads that come with Stageward.

It may import the core and torch, and nothing of `rank`. A workload does not know how it is spread over ranks.
"""
