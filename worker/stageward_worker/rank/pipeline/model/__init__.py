"""A rank's part of the `model`: `building` its layers, `tracking` its state, and the norms of its `gradients`."""
