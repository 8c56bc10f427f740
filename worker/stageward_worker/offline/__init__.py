"""What commands do with a model and its data outside a job: `export`, `preview`, and `sizing` for an estimate.

It may import the ranks' and the workloads' code. It imports torch, so a command imports it only when it is run.
"""
