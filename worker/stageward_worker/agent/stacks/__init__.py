"""Reads the Python stacks of a rank's processes, whatever state they are in.

| Module | Its concern |
|---|---|
| `reader` | Which way of reading to try when |
| `inside` | Asking the process itself, which needs no ptrace |
| `py_spy` | Reading its memory, which works even if it is suspended |
| `threads` | What either gives, and the messages that are made of it |
| `own_paths` | The user's own paths, in place of those of an uploaded copy |
"""
