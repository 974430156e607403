"""Compare the times of a server's kernels with those that NVIDIA measured for vLLM, or fit their constants.

python -m benchmarks.serving_kernels CLONE [--fit]

CLONE is a checkout of https://github.com/ai-dynamo/aiconfigurator. Reading it needs pyarrow, and fitting needs SciPy.
A third of the shapes, chosen by their checksum, is held out on every card and in every dtype.
"""

import argparse
import zlib
from collections import defaultdict
from math import log
from pathlib import Path
from statistics import median, quantiles
from typing import NamedTuple

from metatensor.core.servers import AllReduce, Attention, Pointwise, Product
from metatensor.hardware import server_timing
from metatensor.hardware.cards import find_card
from metatensor.hardware.server_timing import Batch, Rates

DATA = "aic-core/src/aiconfigurator_core/systems/data"
# Their names for cards, and ours.
CARDS = {"a100_sxm": "a100-80gb", "l40s": "l40s", "h100_sxm": "h100", "h200_sxm": "h200", "b200_sxm": "b200"}
# The bytes of a weight with its scales, and the dtype of the product.
FORMATS = {
    "bfloat16": (2, "bfloat16"),
    "float16": (2, "bfloat16"),
    "fp8": (1, "float8"),
    "fp8_block": (1, "float8"),
    "int4_wo": (0.52, "bfloat16"),
    "w4a16_mxfp4": (0.53, "bfloat16"),
}
MOST_TOKENS = 16384
MOST_FITTED = 2000
# Small weights stay in an L40S's cache while they are timed. Without a bound, the fit would make up for that here.
LEAST_MICROSECONDS = 1.5


class Case(NamedTuple):
    kernel: object
    batch: Batch
    # What decides whether it is held out.
    shape: tuple
    # The kernels that were timed together with it.
    others: tuple = ()


def linear(outputs, inputs, format):
    size, dtype = FORMATS[format]
    return Product("", outputs * inputs, outputs * inputs * size, 2 * (outputs + inputs), dtype)


def product(row):
    """Layers as wide as those of language models. FP8 in blocks is left out, since it was timed without a graph."""
    outputs, inputs, format = row["n"], row["k"], row["gemm_dtype"]
    if format not in FORMATS or format == "fp8_block" or min(outputs, inputs) < 1024 or inputs > 16384:
        return None
    return Case(linear(outputs, inputs, format), Batch(1, row["m"], 0), (outputs, inputs))


def experts(row):
    """Each expert is split over up to eight ranks, as by default, and the routing is slightly uneven.

    FP8 with one scale for each tensor is left out. On Hopper its kernel had a quarter of the speed of FP8 in blocks.
    """
    is_usual = row["moe_ep_size"] == 1 and row["moe_tp_size"] <= 8 and row["distribution"] == "power_law_1.01"
    if row["moe_dtype"] not in FORMATS or row["moe_dtype"] == "fp8" or not is_usual:
        return None
    size, dtype = FORMATS[row["moe_dtype"]]
    hidden, inner, active = row["hidden_size"], row["inter_size"] // row["moe_tp_size"], row["topk"]
    weights, token_bytes = 3 * hidden * inner, 2 * active * (3 * hidden + 6 * inner)
    kernel = Product("", weights, weights * size, token_bytes, dtype, row["num_experts"], active)
    return Case(kernel, Batch(1, row["num_tokens"], 0), (hidden, inner, active, row["num_experts"]))


def attention(row):
    heads, key_heads, width = row["num_heads"], row["num_key_value_heads"], row.get("head_dim", 128)
    if heads < 4 or width > 256:
        return None
    position_bytes, flops = 2 * key_heads * width * _cache_size(row), 4 * heads * width
    window, is_narrow = row.get("window_size") or None, _cache_size(row) == 1
    kernel = Attention("", position_bytes, 4 * heads * width, flops, flops, window, is_narrow)
    return Case(kernel, Batch(row["batch_size"], row["isl"], row["step"]), (heads, key_heads, width))


def prompt_attention(row):
    """One prompt at a time, as for the time to the first token."""
    return attention(row) if row["batch_size"] == 1 and row["isl"] > 1 else None


def latent_attention(row):
    """A whole attention layer of DeepSeek-V3, with its projections."""
    heads, format = row["num_heads"], row["gemm_type"]
    if heads < 8 or format not in FORMATS:
        return None
    kernel = Attention("", 576 * _cache_size(row), 2 * heads * 1088, 2 * heads * 1088, 2 * heads * 320)
    sizes = (1536 + 576, 7168), (heads * 192, 1536), (heads * 256, 512), (7168, heads * 128)
    others = [linear(*size, format) for size in sizes] + [Pointwise("", 4 * 2112), Pointwise("", 4 * heads * 192)]
    return Case(kernel, Batch(row["batch_size"], 1, row["step"]), (heads, row["batch_size"]), tuple(others))


def all_reduce(row):
    if "graph" not in row["kernel_source"] or not 2048 <= row["message_size"] <= MOST_TOKENS * 8192:
        return None
    return Case(AllReduce("", 2 * row["message_size"], row["num_gpus"]), Batch(1, 1, 0), (row["message_size"],))


def _cache_size(row):
    return 1 if row["kv_cache_dtype"] == "fp8" else 2


TABLES = {
    "gemm/vllm/*/gemm_perf.parquet": product,
    "moe/vllm/*/moe_perf.parquet": experts,
    "attention/vllm/*/generation_attention_perf.parquet": attention,
    "attention/vllm/*/context_attention_perf.parquet": prompt_attention,
    "mla/vllm/*/mla_generation_module_perf.parquet": latent_attention,
    "comm/vllm/*/custom_allreduce_perf.parquet": all_reduce,
}


def measurements(clone):
    """Yield each case with its card and its seconds, from the newest release that was measured on that card."""
    from pyarrow import parquet

    for folder, name in CARDS.items():
        card = find_card(name)
        for pattern, case_of in TABLES.items():
            paths = Path(clone, DATA, folder).glob(pattern)
            newest = max(paths, key=lambda path: [int(part) for part in path.parent.name.split(".")], default=None)
            for row in parquet.read_table(newest).to_pylist() if newest else ():
                case = case_of(row)
                if case and row["latency"] > 0 and case.batch.sequences * case.batch.new <= MOST_TOKENS:
                    yield case, card, row["latency"] / 1000


def is_held_out(case):
    return zlib.crc32(repr(case.shape).encode()) % 3 == 0


def modelled(kernels, case, card):
    return sum(server_timing.kernel_seconds(kernel, case.batch, card) for kernel in kernels)


def fit(measured):
    """Print the table of rates that fits the cases that are not held out."""
    from scipy.optimize import least_squares

    groups = defaultdict(lambda: defaultdict(list))
    for case, card, seconds in measured:
        if not is_held_out(case):
            work = server_timing.work_of(case.kernel, case.batch, card)
            groups[work.kind][server_timing.measured_family(card)].append((work, case, card, seconds))

    def errors(rates, rows):
        return [
            log((server_timing.seconds_at(Rates(*rates), work, card) + rest) / seconds)
            for work, rest, card, seconds in rows
        ]

    # Latent attention comes last, since it was timed together with products.
    for kind in sorted(groups, key=lambda kind: (kind == "latent attention", kind)):
        print(f'    "{kind}": {{')
        for family, rows in groups[kind].items():
            rows = sorted(rows, key=lambda row: zlib.crc32(repr(row[0]).encode()))[:MOST_FITTED]
            sample = [(work, modelled(case.others, case, card), card, seconds) for work, case, card, seconds in rows]
            bounds = (LEAST_MICROSECONDS, 0.01, 0.01), (200, 1, 1)
            found = least_squares(errors, (5, 0.8, 0.6), bounds=bounds, loss="soft_l1", f_scale=0.1, args=(sample,))
            server_timing.RATES.setdefault(kind, {})[family] = Rates(*found.x)
            print('        "{}": Rates({:.1f}, {:.2f}, {:.2f}),'.format(family, *found.x))
        print("    },")


def compare(measured):
    errors = defaultdict(lambda: ([], []))
    for case, card, seconds in measured:
        error = abs(modelled((case.kernel, *case.others), case, card) / seconds - 1)
        for key in server_timing.work_of(case.kernel, case.batch, card).kind, f"on {card.name}", "of all":
            errors[key][is_held_out(case)].append(error)
    print(f"{'':20}{'fitted':>8}{'median':>8}{'held out':>10}{'median':>8}{'1 in 10':>9}")
    for key, (fitted, held) in sorted(errors.items(), key=lambda item: (item[0].startswith(("on ", "of ")), item[0])):
        tail = quantiles(held, n=10)[-1]
        print(f"{key:20}{len(fitted):8}{median(fitted):8.1%}{len(held):10}{median(held):8.1%}{tail:9.0%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("clone", type=Path)
    parser.add_argument("--fit", action="store_true", help="print the table for hardware/server_timing.py")
    options = parser.parse_args()
    if not (options.clone / DATA).is_dir():
        parser.error(f"{options.clone} has no folder {DATA}")
    (fit if options.fit else compare)(measurements(options.clone))


if __name__ == "__main__":
    main()
