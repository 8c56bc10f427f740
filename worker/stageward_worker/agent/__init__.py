"""The daemon of a node. It imports no torch, so nothing that a rank does can silence it."""
