# It has every key but `workload.huggingface` and `epochs`, and no value is the default, apart from the version.
version: 1
name: every key
steps: 20
seed: 7
device: cpu
output: ../results
resume: ../checkpoints/pipeline
workload:
  python: ../model.py:Workload
  args: {fail_at: 30}
pipeline:
  ranks: 2
  microbatches: 2
  schedule: zero_bubble
  chunks: 3
  streams: recv_on_default
  layers_per_stage: [2, 1]
  memory_limit_mb: 512
  plan: ../plan.json
  allow_unsafe: true
  min_ranks: 1
tensor_parallel: {ranks: 2, partial_send: false, backward_stream: side}
data_parallel: {ranks: 2, sharding: allgather, overlap: false, bucket_mb: 0.5, min_ranks: 1}
precision: bf16
recompute: true
compile: true
clip_grad_norm: 5e-1
eval: {every_steps: 5, microbatches: 3}
checkpoint: {every_steps: 4, keep: 2}
trace: {steps: [2, 20]}
tensorboard: true
timeouts: {startup_s: 300, compute_s: 60, eval_s: 200, checkpoint_s: 100, node_s: 2.5, transfer_s: 4}
max_recoveries: 1
env: {NCCL_DEBUG: WARN, RETRIES: 3}
files: {notes.txt: SGVsbG8uCg==}
waive: [data, state, side_channels, order, backward, optimizer, model, weights, architecture, text, replay, copies]
skip_non_finite: 2
faults:
  - {kind: side_stream_recv, rank: 1, step: 3}
  - {kind: one_queue}
