"""The daemon of a node. It starts and ends ranks as the coordinator says, and reports how they are.

It is part of the watchdog, and does not know what its ranks compute. It may import the protocol and `entry_points`, but
no torch, so that nothing a rank does can silence it.
"""
