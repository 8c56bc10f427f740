"""Watches a script from within its own process, and tells the agent what it waits for and where.

`calls` notes the script's calls of `torch.distributed`, and `flight` reads what PyTorch's Flight Recorder has of its
collectives. `ops` joins the two, `frames` reads the stacks, and `waits` decides from all that whether the rank waits.
The `reporter` does so a few times a second, and sends each result as a line of JSON in the form of a `Report`.
`nesting` keeps out the processes that a launcher below the rank has started.

It runs in the user's Python, so it imports only the standard library and `traffic`, and it never imports torch first.
"""
