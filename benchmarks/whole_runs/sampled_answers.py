"""Each step trains on what the model has just generated."""

import torch
import transformers
from data import VOCABULARY, pad, texts

sizes = dict(hidden_size=128, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4)
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=VOCABULARY, eos_token_id=None, **sizes))
optimizer = torch.optim.AdamW(model.parameters())
prompts = pad(texts(8, longest=16))
for _ in range(8):
    ids = model.generate(prompts, max_new_tokens=60, do_sample=True, pad_token_id=0)
    model(ids, labels=ids).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
model.eval().generate(pad(texts(64, longest=16)), max_new_tokens=200, pad_token_id=0)
