"""Jobs and plans as plain data, and the pure functions over them.

The modules here read the job file and what it names. `plans` defines a plan and proves it safe, and `planner` looks for
a fast one. This package imports no other part of Stageward, and no torch.

The Python modules of Stageward are internal; `docs/reference.md` lists the public surface.
"""
