"""One training step on one rank, in its plain form.

The `executor` runs the rank's list of ops on the `stages` of its `model`, over the attempt's `connections`. The step
ends with the `commit`, after which the weights are updated. `speed` has faster subclasses of some of these.

It may import `state`, `parallel`, `comm` and `monitoring`.
"""
