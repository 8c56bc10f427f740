"""One training step on one rank.

The `executor` runs the rank's list of ops on the `stage`s of its `model`, over the attempt's `connections`. The step
ends with the `commit`, after which the weights are updated.

It may import `state`, `parallel`, `comm`, `products` and `monitoring`.
"""
