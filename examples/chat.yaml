# Teaches a small chat model some of Stageward's words, with a LoRA adapter.
epochs: 4
output: out/chat
workload:
  huggingface: HuggingFaceTB/SmolLM2-135M-Instruct
  args:
    text: chat.jsonl
    packing: false
    microbatch_size: 2
    lora: {rank: 16, alpha: 32}
    learning_rate: 1e-3
pipeline: {ranks: 2, microbatches: 4, schedule: 1f1b}
clip_grad_norm: 1.0
