"""What runs on a node: its `agent`, the `rank` processes that the agent starts, and the `workloads` that they train.

The agent and the ranks share no code but `entry_points`. This package may import the core and the protocol, and
nothing of the coordinator.
"""
