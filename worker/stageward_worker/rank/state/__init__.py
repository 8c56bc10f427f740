"""A rank's training state, and the forms in which it is kept in memory.

`training_state` is the one list of what that state consists of. A `replay`, the `snapshots` in the agent's memory,
checkpoints and the export of the model all read and write it through that list. State in plain Python `objects` is
found by walking them, for layers (`attributes`) and for `optimizers`, and `trackers` pack its changes. `untracked`
covers, for one step, the surroundings that no tracker follows.

It may import `parallel`, `comm` and `monitoring`, and knows nothing of stages or ops.
"""
