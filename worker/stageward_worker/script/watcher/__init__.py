"""Watches a script from within its own process, and tells the agent what it waits for and where.

| Module | Its facts |
|---|---|
| `groups` | The script's process groups, and their members |
| `calls`, `wrappers` | Its calls of `torch.distributed`, and which of them each thread is inside of |
| `recorders` | What Flight Recorder has of each op, with one reader for each of torch's back ends |
| `marks` | How far each CUDA stream has got |
| `graphs` | What it has captured in CUDA graphs, and how often it replays them |
| `threads`, `frames` | Where its threads stand |
| `steps`, `weights`, `endings` | Its steps, the weights that it has begun with, and how it ends |
| `loaders` | The DataLoader's worker that it waits for |
| `frameworks`, `journal` | The collectives of each step, and what DDP, FSDP, ZeRO and loaders do between them |
| `origins`, `purposes`, `module_names` | Which line, framework and module each of those comes from |
| `gradients`, `makings` | The parameters that DDP got no gradient for, and the calls of `new_group` |
| `imports` | What a warm restart could import for it |

`ops` and `gpu_ops` join these into the rank's ops, and `waits` decides which of them it waits for. The `reporter` has
the `observer` do so a few times a second, and sends each result as a line of JSON in the form of a `Report`. `causes`
adds what explains a hang in the model's terms.
`nesting` tells a process's place in its group, for ranks that a launcher below the rank has started.

It runs in the user's Python, so it imports only the standard library and `interprocess`, and it never imports torch.
Every patch of torch or Python, and every use of their private parts, is in a module named `private_torch`.
"""
