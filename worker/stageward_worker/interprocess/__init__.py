"""How the processes of a node start and observe each other. The agent, the ranks and a script's watcher share it.

It imports no torch, and nothing else of the worker.
"""
