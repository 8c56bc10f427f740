# It has every argument of a Hugging Face workload but `lora`, and spells some keys and values in other letter cases.
Epochs: 1.5
device: CUDA
workload:
  huggingface: ./model
  args:
    text: [train.jsonl, more.txt]
    text_field: body
    eval_text: held-out.jsonl
    subset: english
    split: first
    eval_split: second
    packing: false
    shuffle: false
    sequence_length: 64
    microbatch_size: 2
    loss_chunk_tokens: 32
    tokenizer: ./tokenizer
    chat_template: template.jinja
    dtype: bf16
    from_scratch: true
    config: {attn_pdrop: 0.0}
    optimizer: sgd
    learning_rate: 1e-4
    weight_decay: 0.1
    warmup_steps: 20
    decay: cosine
    final_learning_rate: 1e-6
pipeline: {ranks: 4, schedule: order.csv, streams: Default}
