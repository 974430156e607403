"""Three steps of nanochat's first speedrun on one of eight ranks, with the model and optimizer of a checkout."""

import sys

import torch

DEPTH, BATCH, SEQ, ACCUMULATION = 24, 16, 2048, 2


def main(checkout):
    sys.path.insert(0, checkout)
    from nanochat import gpt

    # The source's PyTorch 2.9 kept this norm in bfloat16 under autocast. 2.13 gives float32, which attention refuses.
    gpt.norm = torch.autocast("cuda", enabled=False)(gpt.norm)
    torch.distributed.init_process_group("nccl")
    torch.set_float32_matmul_precision("high")
    config = gpt.GPTConfig(SEQ, n_layer=DEPTH, n_head=DEPTH // 2, n_kv_head=DEPTH // 2, n_embd=64 * DEPTH)
    with torch.device("meta"):
        model = gpt.GPT(config)
    model.to_empty(device="cuda").init_weights()
    optimizer, compiled = model.setup_optimizer(), torch.compile(model, dynamic=False)
    for _ in range(3):
        for _ in range(ACCUMULATION):
            ids, labels = (torch.randint(config.vocab_size, (BATCH, SEQ), device="cuda") for _ in range(2))
            with torch.autocast("cuda", torch.bfloat16):
                loss = compiled(ids, labels)
            (loss / ACCUMULATION).backward()
        optimizer.step()
        model.zero_grad()


if __name__ == "__main__":
    main(sys.argv[1])
