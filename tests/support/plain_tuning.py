"""Tuning on conversations with `transformers` and `peft` alone, sharing no code with Stageward."""

import torch
from torch.nn.utils.rnn import pad_sequence

MARKED = (
    "{% for turn in messages %}<{{ turn.role }}> {% if turn.role == 'assistant' %}"
    "{% generation %}{{ turn.content }} <end>{% endgeneration %}{% else %}{{ turn.content }} <end>{% endif %} "
    "{% endfor %}"
)
"""The tiny tokenizer's template, with the marks from which `transformers` makes its own mask."""


def tune(model, tokenizer, steps, rate):
    """Each step is a list of micro-batches, and each of those a list of conversations. Returns the losses."""
    optimizer, losses = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], rate), []
    for microbatches in steps:
        batches = [_batch(tokenizer, conversations) for conversations in microbatches]
        counts = [(batch["labels"] != -100).sum() for batch in batches]
        loss = sum(model(**batch).loss * count for batch, count in zip(batches, counts, strict=True)) / sum(counts)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def _batch(tokenizer, conversations):
    encoded = tokenizer.apply_chat_template(conversations, chat_template=MARKED, return_assistant_tokens_mask=True)
    tokens, answers = (
        pad_sequence(list(map(torch.tensor, encoded[key])), True) for key in ("input_ids", "assistant_masks")
    )
    mask = pad_sequence(list(map(torch.tensor, encoded["attention_mask"])), True)
    return {"input_ids": tokens, "attention_mask": mask, "labels": tokens.where(answers == 1, -100)}
