# Fine-tunes distilgpt2 on Stageward's own docs. From step 3 on, every receive that rank 1 makes on a side
# stream hangs, so you can watch the diagnosis and the reroute.
name: demo
steps: 12
workload:
  huggingface: distilbert/distilgpt2
  args:
    text: [../README.md, ../docs/jobs.md, ../docs/plans.md, ../docs/recovery.md]
    sequence_length: 128
    microbatch_size: 1
    learning_rate: 1e-4
pipeline:
  ranks: 2
  microbatches: 8
  schedule: 1f1b
clip_grad_norm: 1.0
eval: {every_steps: 2, microbatches: 4}
faults:
  - {kind: side_stream_recv, rank: 1, step: 3}
