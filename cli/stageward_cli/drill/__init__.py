"""The work behind `stageward drill`: seeded faults in real jobs, and how well Stageward dealt with them.

`trials` says what a trial is, `faults` and `script_faults` draw them, `runner` runs them and `scoring` judges them.
Faults of nodes and links need a `testbed`. All may import whatever `stageward_cli` may, and so no torch: the drill's
workload and its script are in the worker package, and are only named here.
"""
