"""The agent's side of a plain script's ranks. `process` carries out the orders for one rank, and has these parts:

| Module | Its concern |
|---|---|
| `setup`, `warm_starts` | The rank's command and environment, and whether it can be forked warm |
| `console` | What it prints |
| `watchers`, `last_report`, `time_outs` | What its watcher says, and how much of that is still true |
| `outside`, `ras` | What can be read of it from outside, and what NCCL says of it, while its watcher is silent |
| `standstill`, `activity`, `children` | Whether its processes work while it stands still, and which it waits for |
| `inner_ranks` | The ranks that it has started itself |
| `ending`, `saves` | Ending it, after it has had time to save |
| `kept` | Its training state, which is kept for a restart |
| `report` | The pure function that makes its report of all those facts |
"""
