"""Jobs and plans as plain data, and the pure functions over them. No torch.

The Python modules of Stageward are internal; `docs/reference.md` lists the public surface.
"""
