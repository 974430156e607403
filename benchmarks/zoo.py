"""`make zoo`: check small instances of real architectures with free sizes, and compare with eager at others."""

import argparse
import importlib.util
import json
import re
import resource
import signal
import sys
import warnings
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
import transformers as hf
from transformers.models.auto import modeling_auto

import metatensor as mt
from metatensor.analysis.paths.guards import broken_guard
from metatensor.api.program import first_program
from metatensor.runtime.locations import location_of_error
from metatensor.symbolic import substitute
from metatensor.workloads.request import Request

SMALL = {
    1: "n_group topk_group first_k_dense_replace",
    2: """num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers
        num_experts_per_tok""",
    4: """num_attention_heads num_key_value_heads n_head n_heads num_heads encoder_attention_heads
        decoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts""",
    16: """head_dim d_head d_kv kv_lora_rank q_lora_rank v_head_dim qk_nope_head_dim qk_rope_head_dim rotary_dim
        hidden_size_per_layer_input""",
    64: "hidden_size n_embd d_model dim embedding_size emb_dim embed_dim word_embed_proj_dim lru_width",
    128: """intermediate_size d_ff ffn_dim d_inner n_inner encoder_ffn_dim decoder_ffn_dim moe_intermediate_size
        shared_expert_intermediate_size ffn_hidden_size dff hidden_dim""",
}
_TEXT = {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 128, "num_hidden_layers": 2}
_ATTENTION = _TEXT | {"num_attention_heads": 4, "num_key_value_heads": 4}
_MAMBA_2 = _ATTENTION | {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}
_SHARED = _ATTENTION | {"num_hidden_layers": 4, "layers_block_type": ["linear_attention", "hybrid"] * 2}
# Recurrent and hybrid models, whose sizes depend on each other in ways that `shrink` does not know.
SMALL_CONFIGS = {
    "BambaForCausalLM": _MAMBA_2 | {"attn_layer_indices": [1]},
    "GraniteMoeHybridForCausalLM": _MAMBA_2 | {"layer_types": ["linear_attention", "full_attention"]},
    "JambaForCausalLM": _ATTENTION | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 4},
    "Lfm2MoeForCausalLM": _ATTENTION | {"layer_types": ["conv", "full_attention"], "num_dense_layers": 2},
    "Mamba2ForCausalLM": _TEXT | {"num_heads": 8, "head_dim": 16, "n_groups": 1, "state_size": 8, "chunk_size": 8},
    "RecurrentGemmaForCausalLM": _ATTENTION | {"num_hidden_layers": 3},
    "RwkvForCausalLM": _TEXT,
    "xLSTMForCausalLM": {"hidden_size": 128, "num_heads": 2, "vocab_size": 128, "num_hidden_layers": 2},
    "ZambaForCausalLM": _SHARED,
    "Zamba2ForCausalLM": _SHARED | {"mamba_d_state": 8, "chunk_size": 8},
}
MAX_PARAMETERS = 140_000_000
# Of CPU time, for eager's runs and again for ours. `check` starts no new path after CHECK_SECONDS.
MAX_SECONDS = 100
CHECK_SECONDS = 40
TRAINING_SIZES = {"batch": 4, "seq": 32}
TIMM = [
    "resnet18",
    "resnext50_32x4d",
    "seresnet18",
    "densenet121",
    "vgg11",
    "xcit_nano_12_p16_224",
    "efficientnet_b0",
    "mobilenetv3_small_050",
    "convnext_atto",
    "regnety_002",
    "ghostnet_100",
    "repvgg_a0",
    "dla34",
    "hrnet_w18_small",
    "inception_v3",
    "vit_tiny_patch16_224",
    "deit_tiny_patch16_224",
    "swin_tiny_patch4_window7_224",
    "mixer_s16_224",
    "poolformer_s12",
    "pvt_v2_b0",
]


def shrink(config, thorough=False):
    """With `thorough`, it sets the sizes that the config stores under other names or leaves as None too."""
    changes = {}
    for value, names in SMALL.items():
        for name in names.split():
            stored = config.attribute_map.get(name, name) if thorough else name
            size = vars(config).get(stored, 0)
            if (type(size) is int and size > value) or (thorough and size is None):
                changes[stored] = value
    settings = {
        name: shrink(each, thorough) if isinstance(each, hf.PretrainedConfig) else each
        for name, each in vars(config).items()
    } | changes
    layers = getattr(config, "num_hidden_layers", None)
    for name, each in settings.items():
        if (
            isinstance(each, list)
            and len(each) == layers
            and layers > 2
            and any(changes.get(key) == 2 for key in SMALL[2].split()[:6])
        ):
            settings[name] = [each[0], each[-1]]
    return type(config)(**{name: each for name, each in settings.items() if not name.startswith("_")})


def builders(class_name):
    """Ways to build a small model, of which the first that runs is taken."""
    model_class = getattr(hf, class_name)
    config = model_class.config_class
    if class_name in SMALL_CONFIGS:
        return [lambda: model_class(config(**SMALL_CONFIGS[class_name]))]
    configs = lambda: shrink(config()), config, lambda: shrink(config(), thorough=True)
    return [lambda make=make: model_class(make()) for make in configs]


def image_size(model):
    config = getattr(model, "config", None)
    side = getattr(getattr(config, "vision_config", config), "image_size", 224)
    return tuple(side) if isinstance(side, list | tuple) else (side or 224,) * 2


def text_case(name):
    return builders(name), lambda model: (
        {"input_ids": "int64[batch, seq]"},
        [{"batch": 3, "seq": 12}, {"batch": 1, "seq": 20}, {"batch": 2, "seq": 16}],
    )


def image_inputs(model):
    height, width = image_size(model)
    name = "pixel_values" if hasattr(model, "config") else "x"
    points = [
        {"batch": batch, "height": height + more, "width": width + more}
        for batch, more in ((3, 0), (1, 0), (2, 32), (2, 0))
    ]
    return {
        name: f"float32[batch, {getattr(getattr(model, 'config', None), 'num_channels', 3)}, height, width]"
    }, points


def cases():
    found = {}
    for table, is_text in (("CAUSAL_LM", True), ("MASKED_LM", True), ("IMAGE_CLASSIFICATION", False)):
        for names in getattr(modeling_auto, f"MODEL_FOR_{table}_MAPPING_NAMES").values():
            name = names if isinstance(names, str) else names[0]
            found[name] = (
                (lambda name=name: text_case(name)) if is_text else (lambda name=name: (builders(name), image_inputs))
            )
    points = [
        {"batch": 3, "seq": 12, "target": 5},
        {"batch": 1, "seq": 20, "target": 9},
        {"batch": 2, "seq": 7, "target": 3},
    ]
    decoding = {"decoder_input_ids": "int64[batch, target]"}
    found["T5"] = lambda: (
        builders("T5ForConditionalGeneration"),
        lambda _: ({"input_ids": "int64[batch, seq]", **decoding}, points),
    )
    audio = [{**each, "seq": 3000} for each in points]
    found["Whisper"] = lambda: (
        builders("WhisperForConditionalGeneration"),
        lambda _: ({"input_features": "float32[batch, 80, seq]", **decoding}, audio),
    )
    if importlib.util.find_spec("timm"):
        found |= {
            f"timm.{name}": lambda name=name: (
                [lambda: importlib.import_module("timm").create_model(name)],
                image_inputs,
            )
            for name in TIMM
        }
    if importlib.util.find_spec("diffusers"):
        images = [{"batch": batch, "height": side, "width": side + 8} for batch, side in ((3, 16), (1, 24), (2, 32))]
        found["diffusers.UNet"] = lambda: (
            [unet],
            lambda _: ({"sample": "float32[batch, 3, height, width]", "timestep": "int64[batch]"}, images),
        )
    return found


def unet():
    blocks = {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D")}
    return importlib.import_module("diffusers").UNet2DModel(block_out_channels=(32, 64), **blocks)


def real_inputs(specs, sizes):
    def make(text):
        layout = mt.spec(re.sub(r"\b[a-z]+\b(?!\[)", lambda name: str(sizes[name[0]]), text))
        return torch.randint(5, 25, layout.shape) if layout.dtype == "int64" else torch.randn(layout.shape)

    return {name: make(text) for name, text in specs.items()}


def first_output(result):
    return result if not hasattr(result, "keys") else next(each for each in result.values() if each is not None)


@dataclass
class EagerRun:
    sizes: dict
    inputs: dict
    output: torch.Tensor


def eager_runs(build, describe):
    with torch.device("meta"):
        if sum(each.numel() for each in build().parameters()) > MAX_PARAMETERS:
            raise MemoryError(f"more than {MAX_PARAMETERS:,} parameters")
    torch.manual_seed(0)
    model = build().eval()
    specs, points = describe(model)
    runs = []
    for sizes in points:
        inputs = real_inputs(specs, sizes)
        try:
            runs.append(EagerRun(sizes, inputs, first_output(model(**inputs))))
        except Exception:
            if not runs:
                raise
    return model, specs, runs


@dataclass
class Outcome:
    """How one model fared. `shapes` and `values` say what went wrong, and are empty for agreement."""

    verdict: str
    shapes: str
    values: str


def symbolic_inputs(specs, first_sizes):
    fakes = {name: mt.spec(text) for name, text in specs.items()}
    if "height" not in first_sizes:
        return fakes
    examples = {name: mt.Dim(name, example=first_sizes[name]) for name in ("height", "width")}
    return {
        name: mt.empty([examples.get(str(size), size) for size in each.shape], dtype=each.dtype)
        for name, each in fakes.items()
    }


def judge(model, specs, runs):
    with mt.limits(seconds=CHECK_SECONDS):
        report = mt.check(model, **symbolic_inputs(specs, runs[0].sizes))
    program = report.all_paths()
    covered = [run for run in runs if report.holds(**run.sizes) is not False and program.holds(**run.sizes)]
    shapes = wrong_shape(program, covered) or why_not_free(report, runs)
    # At sizes that no path covers, `run` traces again.
    values = value_difference(program, (covered or runs)[0])
    return Outcome("sampled" if is_sampled(report) else report.verdict, shapes, values)


def is_sampled(report):
    """Whether only loops over a size are left open, and a range of sizes was tried. A limit of ours is no loop."""
    loops = all(gap.pinned and not gap.reason.startswith("the limit of") for gap in report.undecided)
    return report.verdict == "undecided" and loops and bool(report.samples)


def wrong_shape(program, runs):
    for run in runs:
        path = next(each for each in program.paths if broken_guard(each._graph, run.sizes) is None)
        shape = tuple(substitute(size, run.sizes) for size in first_output(path.outputs).shape)
        if shape != run.output.shape:
            return f"WRONG shape {shape} at {run.sizes}"
    return ""


def why_not_free(report, runs):
    """`check` must say ok or have sampled a loop, and admit every size at which eager ran."""
    if report.verdict == "fault":
        return describe_error(report.errors[0].error)
    if report.verdict == "undecided" and not is_sampled(report):
        return " ".join(str(report.undecided[-1]).split())
    for run in runs:
        if not report.holds(**run.sizes):
            return f"WRONG constraints {report.constraints}: eager runs at {run.sizes}"
    return "" if len(runs) >= 2 else "eager ran at only one size"


def value_difference(program, run):
    try:
        got = first_output(program.run(**run.inputs))
    except Exception as error:
        return describe_error(error)
    if got.shape != run.output.shape:
        return f"WRONG shape {got.shape} at {run.sizes}"
    expected, finite = run.output.numpy(), run.output.isfinite().numpy()
    gap = np.abs(got - expected)[finite].max() / max(np.abs(expected[finite]).max(), 1e-30)
    return "" if gap < 1e-3 else f"differs by {gap:.1e} of the scale"


def describe_error(error):
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:150]} at {location_of_error(error).position}"


def out_of_time(*_):
    raise KeyboardInterrupt(f"not done after {MAX_SECONDS} seconds")


@torch.no_grad()
def run_case(name):
    """The name, and either the outcome or the reason why eager gave nothing to compare with."""
    resource.setrlimit(resource.RLIMIT_AS, (11 << 30, 11 << 30))
    signal.signal(signal.SIGPROF, out_of_time)
    signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)
    prepared, failures = None, []
    try:
        candidates, describe = CASES[name]()
        for build in candidates:
            try:
                prepared = prepared or eager_runs(build, describe)
            except Exception as error:
                failures.append(describe_error(error))
        if not prepared:
            return name, failures[0]
        signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)
        return name, judge(*prepared)
    except (Exception, KeyboardInterrupt) as error:
        if not prepared:
            return name, describe_error(error)
        return name, Outcome("not finished", describe_error(error), "not run")


def traced_on_cpu(name, dtype, file):
    """The request for the first config whose forward pass traces. Otherwise it raises the first one's error."""
    config_class, errors = getattr(hf, name).config_class, []
    for make in lambda: shrink(config_class()), lambda: shrink(config_class(), thorough=True), config_class:
        try:
            file.write_text(json.dumps(make().to_dict() | {"architectures": [name]}))
            request = Request(f"hf:{file}", dtype=dtype)
            first_program(request.resolve())
            return request
        except Exception as error:
            errors.append(error)
    raise errors[0]


def train_case(name, card, dtype):
    """The name, whether it traces on the CPU, and why there is no training estimate on the card, if there is none."""
    signal.signal(signal.SIGPROF, out_of_time)
    signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)
    request = None
    try:
        with TemporaryDirectory() as folder:
            request = traced_on_cpu(name, dtype, Path(folder, "config.json"))
            at = replace(request, train=True, gpu=card).estimate_memory().at(**TRAINING_SIZES)
        return name, True, "" if at.by_kind.get("optimizer state") else "WRONG: nothing was trained"
    except (Exception, KeyboardInterrupt) as error:
        return name, request is not None, describe_error(error)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def train_all(options):
    """Whether each causal language model that traces on the CPU has a training estimate on the card."""
    tabled = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
    names = [name for name in CASES if name in tabled and re.search(options.pattern, name)]
    job, traced, estimated = partial(train_case, card=options.train, dtype=options.dtype), 0, 0
    # What every worker would otherwise import for itself.
    job("LlamaForCausalLM")
    with get_context("fork").Pool(options.jobs, maxtasksperchild=8) as pool:
        for name, traces, failure in pool.imap_unordered(job, names):
            traced, estimated = traced + traces, estimated + (not failure)
            if failure:
                print(f"{name}: {'no estimate' if traces else 'left out, as it does not trace'}: {failure}", flush=True)
    print(f"{len(names)} models; {traced} trace on the CPU; {estimated} of those have a training estimate")
    return traced == estimated


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--train", metavar="CARD", help="estimate each causal language model's training step instead")
    parser.add_argument("--dtype", default="float32", help="of the weights, with --train")
    options, outcomes, skipped = parser.parse_args(), [], {}
    if options.train:
        sys.exit(0 if train_all(options) else 1)
    names = [name for name in CASES if re.search(options.pattern, name)]
    with get_context("fork").Pool(options.jobs, maxtasksperchild=1) as pool:
        for name, outcome in pool.imap_unordered(run_case, names):
            if isinstance(outcome, str):
                skipped[name] = outcome
                continue
            outcomes.append(outcome)
            if outcome.shapes or outcome.values or outcome.verdict != "ok":
                shapes, values = outcome.shapes[:320] or "agree", outcome.values or "agree"
                print(f"{name}: {outcome.verdict}; shapes: {shapes}; values: {values}", flush=True)
    print(f"{len(skipped)} left out, for want of a small instance that runs in eager:")
    for name, reason in sorted(skipped.items()):
        print(f"  {name}: {reason}")
    verdicts = Counter(each.verdict for each in outcomes)
    print(f"{len(outcomes)} models;", ", ".join(f"{verdict}: {count}" for verdict, count in verdicts.most_common()))
    print(f"ok or sampled, with eager's shapes: {sum(not each.shapes for each in outcomes)}")
    print(f"eager's values: {sum(not each.values for each in outcomes)}")


warnings.simplefilter("ignore")
hf.logging.set_verbosity_error()
torch.set_num_threads(1)
CASES = cases()
if __name__ == "__main__":
    main()
