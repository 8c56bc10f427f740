"""How ranks talk to each other, and how an abort ends that.

A back end runs work on streams and moves tensors. `channels` send packed `messages` over its wires, and `groups` run
its collectives. The `host_group` carries small agreements between the processes, apart from any device.

It may import `monitoring`, to tell what a rank waits for. It knows nothing of models.
"""
