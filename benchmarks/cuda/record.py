"""Record the peaks, times and refusals of eager and compiled steps on this machine's GPU.

    python record.py card.json

This file needs only PyTorch 2.6 or later and can be copied anywhere. Each step runs in a process of its own, on
random data, and takes under 8 GiB. The file holds figures, the card's name and versions, and nothing is sent.
`python -m benchmarks.cuda card.json`, in a clone of metatensor, compares it with the estimates.
"""

import argparse
import gc
import json
import os
import platform
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

# It rises whenever a step changes, since the comparison builds the steps from this file too.
FORMAT = 1
TIMED_STEPS, SECONDS_FOR_A_STEP = 7, 900
# Batches on the CPU are this many times smaller.
SMALLER_ON_CPU = 16
CLASSES = 1000
# The variables that change the allocator, the workspaces or the precision of products.
VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF", "CUBLAS_WORKSPACE_CONFIG", "NVIDIA_TF32_OVERRIDE")


class Block(nn.Module):
    def __init__(self, width, heads, shared_heads, kernel, dropout):
        super().__init__()
        self.heads, self.kernel, self.dropout = (heads, shared_heads, shared_heads), kernel, dropout
        self.norms = nn.ModuleList([nn.LayerNorm(width), nn.RMSNorm(width)])
        self.qkv, self.out = nn.Linear(width, sum(self.heads) * width // heads), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 6 * width), nn.Linear(3 * width, width)

    def forward(self, x):
        heads = self.qkv(self.norms[0](x)).unflatten(-1, (sum(self.heads), -1)).transpose(1, 2).split(self.heads, 1)
        options = {"dropout_p": self.dropout, "is_causal": True, "enable_gqa": self.heads[0] != self.heads[1]}
        with nullcontext() if self.kernel is None else sdpa_kernel(self.kernel):
            x = x + self.out(F.scaled_dot_product_attention(*heads, **options).transpose(1, 2).flatten(2))
        gate, up = self.up(self.norms[1](x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


class Decoder(nn.Module):
    def __init__(self, shared_heads=8, kernel=None, dropout=0.0, checkpointing=False, words=8192):
        super().__init__()
        self.embed, self.head = nn.Embedding(words, 512), nn.Linear(512, words)
        self.blocks = nn.ModuleList(Block(512, 8, shared_heads, kernel, dropout) for _ in range(4))
        self.checkpointing = checkpointing

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.checkpointing else block(x)
        return self.head(x)


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.embed, self.head = nn.Embedding(CLASSES, 256), nn.Linear(512, CLASSES)
        self.cells = kind(256, 512, 2, batch_first=True)

    def forward(self, tokens):
        return self.head(self.cells(self.embed(tokens))[0])


class Residual(nn.Sequential):
    def forward(self, x):
        return F.relu(x + super().forward(x))


def classifier(layers, width):
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, CLASSES))


def resnet(is_depthwise=False):
    def convolution(width):
        return nn.Conv2d(width, width, 3, padding=1, groups=width if is_depthwise else 1), nn.BatchNorm2d(width)

    layers = [nn.Conv2d(3, 64, 7, 2, 3), nn.MaxPool2d(3, 2, 1)]
    for width in 64, 128, 256:
        layers += [Residual(*convolution(width), nn.ReLU(), *convolution(width)), nn.Conv2d(width, 2 * width, 1, 2)]
    return classifier(layers, 512)


def autoencoder():
    down = [nn.Conv2d(3, 64, 3, 2, 1), nn.GroupNorm(8, 64), nn.SiLU(), nn.Conv2d(64, 128, 3, 2, 1), nn.SiLU()]
    up = [nn.ConvTranspose2d(128, 64, 2, 2), nn.GroupNorm(8, 64), nn.Upsample(scale_factor=2, mode="bilinear")]
    return classifier([*down, *up, nn.Conv2d(64, 16, 3, padding=1)], 16)


def encoder():
    layer = nn.TransformerEncoderLayer(512, 8, 2048, batch_first=True)
    return nn.Sequential(nn.Embedding(CLASSES, 512), nn.TransformerEncoder(layer, 4), nn.Linear(512, CLASSES))


def perceptron():
    return nn.Sequential(nn.Linear(512, 4096), nn.GELU(), nn.Dropout(), nn.Linear(4096, 4096), nn.Linear(4096, CLASSES))


@dataclass(frozen=True)
class Step:
    """A model with a cross-entropy. Its input has the `shape` after the batch, and is token IDs if `of_tokens`."""

    build: Callable
    batch: int
    shape: tuple
    of_tokens: bool = False
    # None for inference.
    optimizer: Callable | None = torch.optim.AdamW
    dtype: torch.dtype = torch.float32
    autocast: torch.dtype | None = None
    channels_last: bool = False
    passes: int = 1
    # The mode of `torch.compile`, or None for eager code.
    mode: str | None = None

    def prepared(self, device):
        """The model, its input and the labels."""
        batch = self.batch if device == "cuda" else max(self.batch // SMALLER_ON_CPU, 2)
        layout = {"memory_format": torch.channels_last} if self.channels_last else {}
        model = self.build().to(device, self.dtype, **layout).train(self.optimizer is not None)
        if self.of_tokens:
            x, labels = (torch.randint(CLASSES, (batch, *self.shape), device=device) for _ in range(2))
        else:
            x = torch.randn(batch, *self.shape, dtype=self.dtype).to(device, **layout)
            labels = torch.randint(CLASSES, (batch,), device=device)
        return model, x, labels

    def stepper(self, model, x, labels):
        """A function that takes one step."""

        def loss(x, labels):
            return F.cross_entropy(model(x).flatten(0, -2).float(), labels.flatten())

        loss = loss if self.mode is None else torch.compile(loss, mode=self.mode)
        optimizer = self.optimizer and self.optimizer(model.parameters(), lr=1e-5)

        def step():
            for _ in range(self.passes):
                casting = torch.autocast(x.device.type, self.autocast) if self.autocast else nullcontext()
                with casting, torch.set_grad_enabled(optimizer is not None):
                    value = loss(x, labels)
                if optimizer is not None:
                    value.backward()
            if optimizer is not None:
                optimizer.step()
                optimizer.zero_grad()

        return step

    def run(self, model, x, labels):
        """What the peak is of: one step of inference, or two of training, since the first makes the state."""
        step = self.stepper(model, x, labels)
        for _ in range(1 if self.optimizer is None else 2):
            step()


@dataclass(frozen=True)
class Call:
    """A call that some card or release refuses. `function` gets a float32 tensor of [4, 8, 24, 24]."""

    function: Callable

    def prepared(self, device):
        return (torch.rand(4, 8, 24, 24, device=device),)

    def stepper(self, x):
        return partial(self.function, x)

    def run(self, x):
        self.function(x)


@contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def pooled_gradient(x):
    with deterministic():
        F.adaptive_avg_pool2d(x.detach().requires_grad_(), 5).sum().backward()


def binary_loss(x):
    with torch.autocast(x.device.type):
        F.binary_cross_entropy(x, x)


def attention_by(kernel, x):
    with sdpa_kernel(kernel):
        F.scaled_dot_product_attention(x, x, x)


def gradient_in_evaluation(x):
    nn.LSTM(24, 8).to(x.device).eval()(x[0])[0].sum().backward()


def decoder(**options):
    return Step(partial(Decoder, **options), 16, (512,), of_tokens=True, autocast=torch.bfloat16)


GPT, RESNET = decoder(), Step(resnet, 64, (3, 160, 160))
EAGER = {
    "mlp": Step(perceptron, 4096, (512,)),
    "mlp-fused-adamw": Step(perceptron, 64, (512,), optimizer=partial(torch.optim.AdamW, fused=True)),
    "mlp-loop-adamw": Step(perceptron, 64, (512,), optimizer=partial(torch.optim.AdamW, foreach=False)),
    "mlp-sgd": Step(perceptron, 4096, (512,), optimizer=partial(torch.optim.SGD, momentum=0.9)),
    "mlp-adafactor": Step(perceptron, 64, (512,), optimizer=torch.optim.Adafactor),
    "gpt": GPT,
    "gpt-float32": replace(GPT, autocast=None),
    "gpt-float16": replace(GPT, autocast=torch.float16),
    "gpt-pure-bfloat16": replace(GPT, autocast=None, dtype=torch.bfloat16),
    "gpt-inference": replace(GPT, optimizer=None),
    "gpt-accumulation": replace(GPT, passes=2),
    "gpt-long": replace(GPT, batch=2, shape=(4096,)),
    "gpt-checkpointing": decoder(checkpointing=True),
    "gpt-shared-heads": decoder(shared_heads=2),
    "gpt-dropout": decoder(dropout=0.1),
    "gpt-odd-vocabulary": decoder(words=30001),
    "gpt-math-attention": decoder(kernel=SDPBackend.MATH),
    "gpt-efficient-attention": decoder(kernel=SDPBackend.EFFICIENT_ATTENTION),
    "gpt-cudnn-attention": decoder(kernel=SDPBackend.CUDNN_ATTENTION),
    "encoder": Step(encoder, 32, (256,), of_tokens=True),
    "encoder-inference": Step(encoder, 32, (256,), of_tokens=True, optimizer=None, dtype=torch.float16),
    "resnet": RESNET,
    "resnet-float16": replace(RESNET, autocast=torch.float16, channels_last=True),
    "resnet-inference": replace(RESNET, optimizer=None),
    "depthwise": replace(RESNET, build=partial(resnet, is_depthwise=True)),
    "autoencoder": Step(autoencoder, 32, (3, 128, 128)),
    "lstm": Step(partial(Recurrent, nn.LSTM), 64, (128,), of_tokens=True),
    "gru": Step(partial(Recurrent, nn.GRU), 64, (128,), of_tokens=True),
}
_COMPILED = "mlp", "gpt", "gpt-pure-bfloat16", "gpt-inference", "gpt-checkpointing", "resnet-float16", "autoencoder"
STEPS = {
    **EAGER,
    **{f"compiled-{name}": replace(EAGER[name], mode="default") for name in _COMPILED},
    "compiled-gpt-cuda-graphs": replace(GPT, mode="reduce-overhead"),
    "integer-product": Call(lambda x: x.long() @ x.long()),
    "half-fft": Call(lambda x: torch.fft.rfft(x.half())),
    "histogram": Call(lambda x: torch.histogram(x, 10)),
    "deterministic-pooling": Call(pooled_gradient),
    "binary-loss-under-autocast": Call(binary_loss),
    "flash-float32": Call(partial(attention_by, SDPBackend.FLASH_ATTENTION)),
    "flash-bfloat16": Call(lambda x: attention_by(SDPBackend.FLASH_ATTENTION, x.bfloat16())),
    "lstm-gradient-in-evaluation": Call(gradient_in_evaluation),
}


def cpu_peaks(run, arguments):
    """The most bytes that the CPU's allocator has handed out, with the tensors from before."""
    held = [tensor for given in arguments for tensor in (given.state_dict().values() if callable(given) else [given])]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profiler:
        run(*arguments)
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    changes = [event.nbytes() for event in events if event.name() == "[memory]"]
    return {"allocated": max(accumulate(changes, initial=sum(tensor.nbytes for tensor in held)))}


def cuda_peaks(run, arguments):
    """The allocator's peaks, and what the card then holds in all, which includes any other process."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    run(*arguments)
    torch.cuda.synchronize()
    free, total = torch.cuda.mem_get_info()
    reserved = torch.cuda.max_memory_reserved()
    beside = total - free - torch.cuda.memory_reserved()
    return {"allocated": torch.cuda.max_memory_allocated(), "reserved": reserved, "total": reserved + beside}


def median_seconds(step, device):
    wait, times = torch.cuda.synchronize if device == "cuda" else lambda: None, []
    for _ in range(TIMED_STEPS if device == "cuda" else 3):
        started = time.perf_counter()
        step()
        wait()
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])


def measure(name, device):
    """One step's row: its figures, or why it was `refused`, or why this machine `failed` to try it."""
    step = STEPS[name]
    torch.manual_seed(0)
    try:
        arguments = step.prepared(device)
        # The first run compiles, and lets the libraries choose their kernels.
        step.run(*arguments)
        gc.collect()
        if isinstance(step, Call):
            return {}
        peaks = (cuda_peaks if device == "cuda" else cpu_peaks)(step.run, arguments)
        return {**peaks, "seconds": median_seconds(step.stepper(*arguments), device)}
    except Exception as error:
        # A compiler that is missing here says nothing of the step.
        is_compilers = type(error).__module__.startswith(("torch._dynamo", "torch._inductor"))
        reason = f"{type(error).__name__}: {error}".strip().splitlines()[0][:200]
        return {"failed" if is_compilers else "refused": reason}


def machine(device):
    facts = {"format": FORMAT, "device": device, "torch": str(torch.__version__), "python": platform.python_version()}
    facts["variables"] = {name: os.environ[name] for name in VARIABLES if name in os.environ}
    if device == "cpu":
        return facts | {"card": platform.machine(), "threads": torch.get_num_threads()}
    card = torch.cuda.get_device_properties(0)
    facts |= {"card": card.name, "capability": f"{card.major}.{card.minor}", "bytes": card.total_memory}
    facts |= {"multiprocessors": card.multi_processor_count}
    return facts | {"cuda": torch.version.cuda, "cudnn": torch.backends.cudnn.version()}


def in_own_process(name, device):
    """A fresh process has an empty allocator, and an error of CUDA's does not spoil the steps after it."""
    command = [sys.executable, __file__, "-", "--device", device, "--one", name]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=SECONDS_FOR_A_STEP, check=False)
    except subprocess.TimeoutExpired:
        return {"failed": f"it took more than {SECONDS_FOR_A_STEP} seconds"}
    if done.returncode:
        return {"failed": f"its process ended with the status {done.returncode}"}
    return json.loads(done.stdout.splitlines()[-1])


def main(words=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path, help="the JSON file to write, which must not exist")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=list(STEPS), metavar="NAME", help=" ".join(STEPS))
    parser.add_argument("--one", help=argparse.SUPPRESS)
    options = parser.parse_args(words)
    if options.one:
        print(json.dumps(machine(options.device) if options.one == "machine" else measure(options.one, options.device)))
        return
    if options.device == "cuda" and not torch.cuda.device_count():
        parser.error("PyTorch sees no GPU here; --device cpu records the CPU")
    try:
        options.file.touch(exist_ok=False)
    except OSError as error:
        parser.error(f"{options.file} cannot be made: {error.strerror}")
    # This process starts no CUDA context, which would count in each step's total.
    facts = machine("cpu") if options.device == "cpu" else in_own_process("machine", "cuda")
    record = {**facts, "steps": {}}
    options.file.write_text(json.dumps(record))
    for number, name in enumerate(options.steps, 1):
        row = record["steps"][name] = in_own_process(name, options.device)
        print(f"{number}/{len(options.steps)} {name}: {row or 'runs'}", flush=True)
        # After each step, so that an interrupted run keeps what it has.
        options.file.write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main()
