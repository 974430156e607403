"""A script that uses packages of GPU kernels which are not installed."""

TRAINER = """
    import torch, transformers as hf
    from apex.optimizers import FusedAdam

    sizes = dict(vocab_size=32000, hidden_size=128, intermediate_size=256, num_hidden_layers=1, num_attention_heads=2)
    model = hf.AutoModelForCausalLM.from_config(hf.LlamaConfig(**sizes), attn_implementation="flash_attention_3")
    rows = [dict(input_ids=torch.ones(1024, dtype=int), labels=torch.ones(1024, dtype=int))] * 32
    options = hf.TrainingArguments("out", bf16=True, max_steps=3, use_liger_kernel=True, save_strategy="no")
    hf.Trainer(model, options, train_dataset=rows, optimizer_cls_and_kwargs=(FusedAdam, {})).train()
"""


def test_trainer_runs_with_liger_flash_attention_and_apex(dry_run):
    found = dry_run(TRAINER, "--gpu", "h100")
    assert found["status"] == 0, found
    assert all(f"what {name} " in str(found["assumptions"]) for name in ("Liger-Kernel", "FlashAttention 3", "Apex"))
    # Less than one copy of the logits in bfloat16.
    assert found["peak"] < 8 * 1024 * 32000 * 2
