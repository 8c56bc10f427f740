# It has every argument of an adapter, and names a model and a dataset on the hub.
steps: 10
workload:
  huggingface: owner/model
  args:
    text: owner/dataset
    lora: {rank: 4, alpha: 16, dropout: 0.1, targets: [q_proj, v_proj]}
pipeline: {ranks: 1}
waive: text
