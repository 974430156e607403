"""Compare serving capacity with vLLM's start-up logs, or the KV cache with transformers' own.

python -m benchmarks.serving [--zoo] [PATTERN]
"""

import argparse
import re
import signal
import tempfile
import tomllib
from pathlib import Path

import torch
import transformers as hf

import metatensor as mt
from metatensor.hardware.cards import find_card
from metatensor.torch import fake_mode, serve_step
from metatensor.torch.hf.caches import cache_parameter, tensors_of
from metatensor.workloads.request import Request

from .checkpoints import target_of

LOGS = tomllib.loads(Path(__file__).with_name("serving_logs.toml").read_text())
TOLERANCE = 0.1
ZOO_SIZES = {"batch": 2, "seq": 24}
ZOO_SECONDS = 40


def capacity(log):
    """The sequences that fit, with the fraction of one more for which there is room, as vLLM prints it."""
    with target_of(log["model"], **log.get("config", {})) as target, tempfile.TemporaryDirectory() as folder:
        card = Path(folder, "card.toml")
        usable = log.get("usable_gib", find_card(log["gpu"]).usable_bytes / 2**30)
        card.write_text(f'like = "{log["gpu"]}"\nusable_gib = {usable}\n')
        memory = Request(target, serve=True, gpu=str(card), **log["options"]).estimate_memory()
        fit = memory.fit({"seq": log["seq"]}, gpu=str(card), vary="batch")
    batch = fit.at.sizes["batch"]
    per_sequence = fit.at.by_kind["kv cache"] / batch
    # Segments that the allocator only keeps cached would be handed back for more of the cache.
    return batch + min((fit.capacity - fit.at.total(expandable_segments=True)) / per_sequence, 1)


def compare_logs(pattern):
    errors = {"development": [], "held out": []}
    for name, log in LOGS.items():
        if re.search(pattern, name):
            ours, theirs = capacity(log), log["tokens"] / log["seq"]
            errors[log["group"]].append(error := ours / theirs - 1)
            print(f"{name:36} {log['group']:12} logged {theirs:7.2f}  ours {ours:7.2f}  {error:+7.1%}", flush=True)
    for group, found in errors.items():
        print(f"{group}: {sum(abs(each) <= TOLERANCE for each in found)} of {len(found)} within {TOLERANCE:.0%}")


def real_cache_bytes(model, batch, seq):
    """What the model's own cache holds after a prompt. The cache keeps one position less than a window has."""
    with torch.no_grad():
        output = model.eval()(torch.ones(batch, seq, dtype=torch.int64), use_cache=True)
    cache = getattr(output, cache_parameter(model.forward))
    tensors = {id(tensor): tensor for _, tensor in tensors_of(cache)}
    nbytes = sum(each.numel() * each.itemsize for each in tensors.values())
    for layer in getattr(cache, "layers", ()):
        if getattr(layer, "sliding_window", seq + 1) <= seq and layer.keys is not None:
            nbytes += sum(each[..., 0, :].numel() * each.itemsize for each in {layer.keys, layer.values})
    return nbytes


def zoo_case(name):
    """None if eager returns no cache, and else what is wrong, if anything."""
    from . import zoo

    try:
        signal.alarm(ZOO_SECONDS)
        with fake_mode():
            fake = zoo.builders(name)[0]()
        if sum(each.numel() for each in fake.parameters()) > zoo.MAX_PARAMETERS // 4:
            return None
        model = zoo.builders(name)[0]()
        real = real_cache_bytes(model, **ZOO_SIZES)
        per_token = real_cache_bytes(model, 1, 3) - real_cache_bytes(model, 1, 2)
        step = serve_step(fake, chunk=32)
    except (Exception, KeyboardInterrupt):
        return None
    try:
        signal.alarm(ZOO_SECONDS)
        at = mt.estimate_memory(step, mt.spec("int64[batch, seq]")).at(**ZOO_SIZES)
    except (Exception, KeyboardInterrupt) as error:
        return zoo.describe_error(error)
    if at.cache_bytes_per_token != per_token:
        return f"WRONG: {at.cache_bytes_per_token} bytes for each token, and {per_token} in eager"
    ours = at.by_kind["kv cache"]
    return "" if ours >= real else f"WRONG: {ours:,} bytes, and {real:,} in eager"


def compare_zoo(pattern):
    from . import zoo

    signal.signal(signal.SIGALRM, zoo.out_of_time)
    names = hf.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
    results = []
    for name in sorted({each for each in names if re.search(pattern, each)}):
        result = zoo_case(name)
        signal.alarm(0)
        if result:
            print(f"{name}: {result}", flush=True)
        results += [] if result is None else [result]
    print(f"{len(results)} models return a cache in eager; ours grows alike and is no smaller for {results.count('')}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--zoo", action="store_true", help="each causal language model, shrunken")
    options = parser.parse_args()
    hf.logging.set_verbosity_error()
    (compare_zoo if options.zoo else compare_logs)(options.pattern)


if __name__ == "__main__":
    main()
