name: tiny-gpt
steps: 100
workload:
  python: tiny_gpt.py:TinyGPT
  args: {blocks: 4, width: 64}
pipeline:
  ranks: 2
  microbatches: 4
clip_grad_norm: 1.0
eval: {every_steps: 50, microbatches: 4}
