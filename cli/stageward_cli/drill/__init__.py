"""The work behind `stageward drill`: seeded faults in real jobs, and how well Stageward dealt with them.

`trials` draws the faults, and `runner` runs and scores them. They may import whatever `stageward_cli` may, and so no
torch: the drill's workload is in the worker package, and is only named here.
"""
