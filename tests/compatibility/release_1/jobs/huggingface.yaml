# It has every argument of a Hugging Face workload, and spells some keys and values in other letter cases.
Steps: 100
device: CUDA
workload:
  huggingface: ./model
  args:
    text: [train.jsonl, more.txt]
    text_field: body
    eval_text: held-out.jsonl
    packing: false
    shuffle: false
    sequence_length: 64
    microbatch_size: 2
    tokenizer: ./tokenizer
    from_scratch: true
    config: {attn_pdrop: 0.0}
    optimizer: sgd
    learning_rate: 1e-4
    weight_decay: 0.1
    warmup_steps: 20
    decay: cosine
    final_learning_rate: 1e-6
pipeline: {ranks: 4, schedule: order.csv, streams: Default}
