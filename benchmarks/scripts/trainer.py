"""transformers' Trainer, with or without peft's adapters."""

import argparse
import random

import torch
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="llama")
parser.add_argument("--lora", action="store_true")
parser.add_argument("--batch-size", type=int, default=4)
parser.add_argument("--length", type=int, default=128)
parser.add_argument("--deepspeed", help="a file with DeepSpeed's config")
parser.add_argument("--no-eval", action="store_true")
args = parser.parse_args()

# Under ZeRO 3 these come first, so that the model is sharded as it is built.
settings = TrainingArguments(
    "out",
    per_device_train_batch_size=args.batch_size,
    per_device_eval_batch_size=args.batch_size,
    gradient_accumulation_steps=2,
    bf16=torch.cuda.is_available(),
    max_steps=3,
    logging_steps=1,
    eval_strategy="no" if args.no_eval else "steps",
    eval_steps=2,
    save_steps=2,
    deepspeed=args.deepspeed,
)
model = AutoModelForCausalLM.from_pretrained(args.model)
if args.lora:
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(model, LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"))


def collate(rows):
    tokens = torch.nn.utils.rnn.pad_sequence([torch.tensor(row["input_ids"]) for row in rows], batch_first=True)
    return {"input_ids": tokens, "attention_mask": (tokens > 0).long(), "labels": tokens.masked_fill(tokens == 0, -100)}


random.seed(0)
rows = [{"input_ids": random.choices(range(1, 500), k=args.length - index % 7)} for index in range(8 * args.batch_size)]
trainer = Trainer(model, settings, collate, train_dataset=rows, eval_dataset=rows[: args.batch_size])
trainer.train()
trainer.save_model()
