"""From the job's `text` to micro-batches. It may import `hub`, and knows nothing of the model but its tokenizer.

`sources` finds the files and datasets, `rows` reads them, and `layouts` says what each row means. `chat` and `encoding`
turn that into tokens, `tokens` keeps them in a cache, and `batches` cuts examples from it.

Each of those steps passes a file, a row, a column or a turn on, or notes in the `account` why it does not, or refuses.
"""
