"""Turns the job's `text` into micro-batches. It may import `hub`, and uses no part of the model but its tokenizer.

`data` runs these steps:

1. `sources` finds the files and datasets, with `splits` to choose among them.
2. `rows` reads them. `headers` finds a table's header, and `structured` tells plain text from other formats.
3. `layouts` and `turns` say what each row means, and `documents` makes a text or a conversation of it.
4. `chat` applies the chat template, and `dropped` checks that it has printed everything.
5. `encoding` makes tokens, `tokens` caches them, and `overlap` checks that none are both trained on and held out.
6. `batches` cuts the tokens into examples and micro-batches.

Each step passes a file, a row, a column or a turn on, or notes in the `account` why it does not, or refuses.
"""
