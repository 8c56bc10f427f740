"""From the job's `text` to micro-batches. It may import `hub`, and knows nothing of the model but its tokenizer.

`sources` finds the files and datasets, `rows` reads them, and `documents` picks the text or the conversation of each
row. `encoding` and `chat` turn those into tokens, `tokens` keeps them in a cache, and `batches` cuts examples from it.
"""
