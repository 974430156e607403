"""`make measuring`: `at.measured()` against real training steps on the CPU.

`peaks FOLDER` takes modules from the `generated` folder of jansel/pytorch-jit-paritybench. `times` takes five models.
"""

import argparse
import statistics
import time
import warnings
from collections import Counter
from itertools import pairwise
from pathlib import Path

import torch

import metatensor as mt
from benchmarks.paritybench import cases_in
from metatensor.analysis.memory.budgets import parse_budget
from metatensor.analysis.memory.measured import DEFAULT_CAP
from metatensor.api.breakdown import measured_where_in_doubt
from metatensor.core.trees import leaves
from metatensor.torch import train_step
from tests.memory_oracle import real_peak

# Larger steps are passed over, so that a sweep takes minutes.
MOST_FLOPS, MOST_PARAMETERS = 2e10, 1e7


def eager_peak(case):
    model, args, kwargs = case.build()
    attributes = [each for module in model.modules() for each in vars(module).values()]
    held = [model, *attributes, *leaves((args, kwargs))]
    return real_peak(lambda: train_step(model)(*args, **kwargs), held=held)


def estimate(case):
    """The case's breakdown, or why it is left out."""
    try:
        model, args, kwargs = case.build()
    except Exception:
        return "cannot be built"
    if not 0 < sum(each.numel() for each in model.parameters()) <= MOST_PARAMETERS:
        return "has no parameters, or too many"
    try:
        at = mt.estimate_memory(train_step(model), *args, **kwargs).at()
    except Exception as error:
        try:
            eager_peak(case)
        except Exception:
            return "does not train in eager"
        print(f"{case.name}: no estimate: {str(error).splitlines()[0]}", flush=True)
        return "trains in eager, but has no estimate"
    return at if at.flops <= MOST_FLOPS else "has too many FLOPs"


def compare_peaks(cases, count, threads):
    steps, left_out = {}, Counter()
    for case in cases:
        outcome = estimate(case)
        if isinstance(outcome, str):
            left_out[outcome] += 1
        else:
            steps[case] = outcome
        if len(steps) == count:
            break
    print(f"{len(steps)} steps; left out: {dict(left_out)}", flush=True)
    for each in threads:
        torch.set_num_threads(each)
        errors = {"modelled": [], "by default": [], "measured": []}
        for case, at in steps.items():
            try:
                real = eager_peak(case)
            except Exception as error:
                print(f"{case.name}: has an estimate, but fails in eager: {str(error).splitlines()[0]}", flush=True)
                continue
            measured = at.measured()
            errors["modelled"].append(modelled := at.peak / real - 1)
            by_default = measured_where_in_doubt(at, parse_budget(DEFAULT_CAP), lambda done, total: None)
            errors["by default"].append(usual := by_default.peak / real - 1)
            errors["measured"].append(error := measured.peak / real - 1)
            if max(abs(usual), abs(error)) > 0.02 or measured.unmeasured:
                found = f"modelled {modelled:+.1%}, by default {usual:+.1%}, measured {error:+.1%}"
                print(f"{case.name}: {real:,} bytes, {found}", flush=True)
                print(*[f"  {call}: {reason}\n" for call, reason in measured.unmeasured], end="", sep="")
        for kind, signed in errors.items():
            found = sorted(map(abs, signed))
            print(
                f"threads={each}, {kind}: {sum(one <= 0.02 for one in found)} of {len(found)} within 2%, "
                f"{sum(one > 0.1 for one in found)} off by over 10%, median {statistics.median(found):.2%}, "
                f"worst {found[-1]:.1%}",
                flush=True,
            )


def real_models():
    """Published architectures at their own widths, with random weights."""
    import transformers as hf

    hf.logging.set_verbosity_error()
    tokens, images = torch.randint(1000, (2, 128)), torch.rand(2, 3, 224, 224)
    minilm = hf.BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536)
    deit = hf.ViTConfig(hidden_size=192, num_attention_heads=3, intermediate_size=768)
    resnet = hf.ResNetConfig(layer_type="basic", depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512])
    return {
        "distilgpt2": lambda: (hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=6)), tokens[:1]),
        "MiniLM-L6": lambda: (hf.BertModel(minilm), tokens),
        "DeiT-tiny": lambda: (hf.ViTForImageClassification(deit), images),
        "ResNet-18": lambda: (hf.ResNetForImageClassification(resnet), images),
        "MobileNetV2": lambda: (hf.MobileNetV2ForImageClassification(hf.MobileNetV2Config()), images),
    }


def real_seconds(model, x, clock, steps=3):
    """The median of the steps that follow the first, which makes the optimizer's state."""
    ends = []

    def optimizer(parameters):
        made = torch.optim.AdamW(parameters)
        made.register_step_post_hook(lambda *_: ends.append(clock()))
        return made

    train_step(model, optimizer, steps=steps + 1)(x)
    return statistics.median(after - before for before, after in pairwise(ends))


def compare_times(clock, threads, names):
    for name, build in real_models().items():
        for each in threads if not names or name in names else ():
            torch.set_num_threads(each)
            torch.manual_seed(0)
            model, x = build()
            ours = mt.estimate_memory(train_step(model), x).at().measured().seconds
            real = real_seconds(model, x, clock)
            print(
                f"{name:12} threads={each} real {real:.3f} s, measured {ours:.3f} s, {ours / real - 1:+.0%}", flush=True
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    peaks, times = commands.add_parser("peaks"), commands.add_parser("times")
    peaks.add_argument("folder", type=Path)
    peaks.add_argument("--part", choices=["tune", "judge"], default="judge")
    peaks.add_argument("--count", type=int, default=200)
    peaks.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    times.add_argument("models", nargs="*")
    times.add_argument("--threads", type=int, nargs="+", default=[1])
    times.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if options.command == "peaks":
        compare_peaks(cases_in(options.folder, options.part), options.count, options.threads)
    else:
        compare_times(time.process_time if options.cpu_time else time.perf_counter, options.threads, options.models)


if __name__ == "__main__":
    main()
