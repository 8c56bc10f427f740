"""The work behind `stageward drill`: seeded faults in real jobs, and how well Stageward dealt with them.

`trials` says what a trial is. `faults`, `endings` and `script_faults` draw them, `runner` runs them and `scoring`
judges them. Faults of nodes and links need a `testbed` and its `network`. None of these imports torch. The `workloads`
do, and are only named here by their paths, for the ranks to load.
"""
