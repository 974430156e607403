"""DeepSpeed's engine, used directly: ZeRO with accumulation, clipping, an evaluation and checkpoints."""

import argparse

import deepspeed
import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--stage", type=int, default=3)
parser.add_argument("--offload", choices=["none", "optimizer", "all"], default="none")
parser.add_argument("--dtype", choices=["bf16", "fp16", "fp32"], default="bf16")
parser.add_argument("--bucket", type=int, default=40_000, help="elements of each of DeepSpeed's buckets")
parser.add_argument("--width", type=int, default=64)
parser.add_argument("--batch-size", type=int, default=32)
parser.add_argument("--accumulate", type=int, default=2)
parser.add_argument("--steps", type=int, default=3)
parser.add_argument("--torch-adam", action="store_true", help="PyTorch's optimizer, which needs no compiler")
parser.add_argument("--local_rank", type=int)
args = parser.parse_args()

zero = {"stage": args.stage, "reduce_bucket_size": args.bucket, "allgather_bucket_size": args.bucket}
if args.stage == 3:
    zero |= {"stage3_prefetch_bucket_size": args.bucket, "stage3_max_live_parameters": 2 * args.bucket}
    zero |= {"stage3_max_reuse_distance": args.bucket, "stage3_param_persistence_threshold": 1_000}
    zero |= {"stage3_gather_16bit_weights_on_model_save": True, "sub_group_size": 2 * args.bucket}
if args.offload != "none":
    zero["offload_optimizer"] = {"device": "cpu", "pin_memory": True}
if args.offload == "all":
    zero["offload_param"] = {"device": "cpu", "pin_memory": True}
config = {
    "train_micro_batch_size_per_gpu": args.batch_size,
    "gradient_accumulation_steps": args.accumulate,
    "gradient_clipping": 1.0,
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-4, "torch_adam": args.torch_adam}},
    "bf16": {"enabled": args.dtype == "bf16"},
    "fp16": {"enabled": args.dtype == "fp16", "initial_scale_power": 4},
    "zero_optimization": zero,
}


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())


deepspeed.init_distributed()
with deepspeed.zero.Init(config_dict_or_path=config, enabled=args.stage == 3):
    model = nn.Sequential(nn.Embedding(1000, args.width), *[Block(args.width) for _ in range(4)])
    model.append(nn.Linear(args.width, 10))
with deepspeed.zero.GatheredParameters(model[-1].weight, modifier_rank=0):
    nn.init.zeros_(model[-1].weight)
groups = [
    {"params": [weight for name, weight in model.named_parameters() if kind in name]} for kind in ("weight", "bias")
]
engine, *_ = deepspeed.initialize(model=model, model_parameters=groups, config=config)


def loss_of_a_batch():
    tokens = torch.randint(1000, (args.batch_size,)).to(engine.device)
    return nn.functional.cross_entropy(engine(tokens).float(), tokens % 10)


for _ in range(args.steps * args.accumulate):
    engine.backward(loss_of_a_batch())
    engine.step()
engine.eval()
with torch.no_grad():
    print("steps", engine.global_steps, "skipped", engine.skipped_steps, "loss", loss_of_a_batch().item())
engine.save_checkpoint("out")
engine.save_16bit_model("out")
