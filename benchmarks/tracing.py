"""The first trace in a fresh process, imports and model building aside, beside PyTorch's own tools."""

import argparse
import gc
import time
import warnings
from multiprocessing import get_context

import torch
import torch._dynamo  # FakeTensorMode would import it during its first call
import transformers as hf
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext

import metatensor as mt
from metatensor.torch import fake_mode, function

TOKENS = torch.int64, {"batch": 2, "seq": 128}
MODELS = {
    "llama": (hf.LlamaForCausalLM, hf.LlamaConfig, *TOKENS),
    "gpt2": (hf.GPT2LMHeadModel, hf.GPT2Config, *TOKENS),
    "bert": (hf.BertForMaskedLM, hf.BertConfig, *TOKENS),
    "resnet50": (
        hf.ResNetForImageClassification,
        hf.ResNetConfig,
        torch.float32,
        {"batch": 2, "3": 3, "height": 224, "width": 192},
    ),
}


def step(model, x, backward):
    with torch.set_grad_enabled(backward):
        logits = model(x).logits
        if backward:
            logits.sum().backward()


def timed(action):
    gc.collect()
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def ours(name, symbolic, backward, entry=mt.trace):
    model_class, config, dtype, sizes = MODELS[name]
    with fake_mode():
        model = model_class(config()).eval()
    x = mt.spec(f"{dtype}[{', '.join(sizes if symbolic else map(str, sizes.values()))}]")
    return timed(lambda: entry(function(step), model, x, backward))


def full_check(name, symbolic, backward):
    return ours(name, symbolic, backward, mt.check)


def fake_tensor_mode(name, symbolic, backward):
    model_class, config, dtype, sizes = MODELS[name]
    real, mode = (
        torch.zeros(*sizes.values(), dtype=dtype),
        FakeTensorMode(shape_env=ShapeEnv() if symbolic else None, static_shapes=True),
    )
    with mode:
        model = model_class(config()).eval()
    context = StatelessSymbolicContext([DimDynamic.STATIC if axis.isdigit() else DimDynamic.DYNAMIC for axis in sizes])
    x = mode.from_tensor(real, static_shapes=False, symbolic_context=context) if symbolic else mode.from_tensor(real)
    with mode:
        return timed(lambda: step(model, x, backward))


def meta_device(name, symbolic, backward):
    model_class, config, dtype, sizes = MODELS[name]
    with torch.device("meta"):
        model, x = model_class(config()).eval(), torch.zeros(*sizes.values(), dtype=dtype)
    return timed(lambda: step(model, x, backward))


def floor(name, symbolic, backward):
    """A dispatch mode that only builds wrappers, from answers that were noted beforehand."""
    from metatensor.core.tape import has_handle
    from metatensor.torch.engine import interception
    from metatensor.torch_private import tree_leaves

    model_class, config, dtype, sizes = MODELS[name]
    answers = []

    def describe(result):
        if isinstance(result, torch.Tensor):
            return result._handle.value.layout
        return type(result)(map(describe, result)) if isinstance(result, list | tuple) else result

    def build(answer):
        if type(answer) is mt.Layout:
            made = answer.memo()
            made._handle = handles[answer]
            return made
        return type(answer)(map(build, answer)) if isinstance(answer, list | tuple) else answer

    def noting(self, overload, types, args=(), kwargs=None):
        result = interception.handle_call(self, overload, types, args, kwargs)
        answers.append(... if args and result is args[0] else describe(result))
        handles.update({each._handle.value.layout: each._handle for each in tree_leaves(result) if has_handle(each)})
        return result

    def replaying(self, overload, types, args=(), kwargs=None):
        answer = next(remaining)
        return args[0] if answer is ... else build(answer)

    handles = {}
    with fake_mode():
        models, x = ([model_class(config()).eval() for _ in range(2)], torch.zeros(*sizes.values(), dtype=dtype))
        interception.Interception.__torch_dispatch__ = noting
        step(models[0], x, backward)
        interception.Interception.__torch_dispatch__, remaining = replaying, iter(answers)
        return timed(lambda: step(models[1], x, backward))


def in_fresh_process(tool, *arguments):
    """Forked from this process, which has imported everything and traced nothing."""
    with get_context("fork").Pool(1) as pool:
        try:
            return pool.apply(tool, arguments)
        except Exception:
            return None


def fastest(tools, *arguments, repeats):
    """The tools take turns, so that a busy spell of the machine does not fall on one alone."""
    rounds = [[in_fresh_process(tool, *arguments) for tool in tools] for _ in range(repeats)]
    return [None if None in times else min(times) for times in zip(*rounds)]


def cell(seconds, own=None):
    return (
        f"{'fails':>15}"
        if seconds is None
        else f"{seconds * 1000:7.0f}" + (f" ({seconds / own:4.1f}x)" if own else " " * 8)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--repeats", type=int, default=5, help="processes for each time; the fastest counts")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    hf.logging.set_verbosity_error()
    print(f"{'milliseconds':28} {'metatensor':>15} {'FakeTensorMode':>15} {'meta device':>15} {'floor':>15}")
    for name in options.models:
        for symbolic, backward in (False, False), (False, True), (True, False), (True, True):
            tools = [ours, fake_tensor_mode] + ([] if symbolic else [meta_device, floor])
            own, *others = fastest(tools, name, symbolic, backward, repeats=options.repeats)
            label = f"{name} {'symbolic' if symbolic else 'static'} {'backward' if backward else 'forward'}"
            print(f"{label:28} {cell(own)}", *[cell(each, own) for each in others], flush=True)
            if name == "llama" and symbolic and not backward:
                (checking,) = fastest([full_check], name, True, False, repeats=options.repeats)
                print(f"{'llama full check':28} {cell(checking)} {cell(others[0], checking)}")


if __name__ == "__main__":
    main()
