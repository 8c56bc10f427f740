"""Jobs and plans as plain data, and the pure functions over them.

`spec` reads the job file and the files that it names. `plans` defines a plan and proves it safe, and `planner` looks
for a fast one. The modules beside them hold what all packages share, such as errors, addresses and the layout of ranks.
This package imports no other part of Stageward, and no torch.

The Python modules of Stageward are internal, except for `keep`. `docs/reference.md` lists the public surface.
"""

from stageward.keeping import keep

__all__ = ["keep"]
