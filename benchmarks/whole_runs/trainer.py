"""transformers' Trainer on texts of uneven length, with logits gathered for a metric."""

import torch
import transformers
from data import VOCABULARY, pad, texts

sizes = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2)
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=VOCABULARY, use_cache=False, **sizes))
options = dict(report_to=[], eval_strategy="steps", eval_steps=40, disable_tqdm=True, remove_unused_columns=False)
transformers.Trainer(
    model,
    transformers.TrainingArguments("out", num_train_epochs=2, gradient_accumulation_steps=2, **options),
    data_collator=lambda rows: {"input_ids": pad(rows), "labels": pad(rows)},
    train_dataset=texts(500, rare=[200]),
    eval_dataset=list(torch.randint(VOCABULARY, (203, 48))),
    compute_metrics=lambda found: {"rows": len(found.predictions)},
).train()
