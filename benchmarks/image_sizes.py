"""`make image-sizes`: check a model of each family of timm and torchvision, and 20 of diffusers, with free sides.

Each verdict is compared with eager at sizes that it accepts and at sizes that it refuses. The rows are saved as they
come, and a later run repeats only those that missed a goal.
"""

import argparse
import json
import re
import signal
import statistics
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import diffusers
import timm
import torch
import torchvision
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

import metatensor as mt
from metatensor.analysis.check.constraints import joined
from metatensor.symbolic import Substitution, substitute
from metatensor.symbolic.substitution import satisfies

IMAGE = ("float32[b, 3, h, w]",)
LATENT = "float32[b, 4, h, w]"
VIDEO = ("float32[b, 3, 16, h, w]",)
STEP = "int64[b]"
LONGEST_TEXT = 200
LONGEST_SECONDS = 10
# Of CPU time, after which a model is given up.
MAX_SECONDS = 30
# Eager runs at the first two of these that the verdict accepts, and at the first two that it refuses. A
# model with more parameters than LARGE_MODEL gets one of each.
LARGE_MODEL = 20_000_000
SIDES = [(7, 9), (40, 33), (32, 64), (65, 97), (64, 96), (128, 128), (224, 224), (256, 256), (224, 225), (2, 1)]


@dataclass
class Case:
    """`builders` has the models of a family by name, and the one with the fewest parameters is checked."""

    builders: dict[str, Callable[[], torch.nn.Module]]
    inputs: tuple[str, ...] = IMAGE


def timm_cases():
    for family in timm.list_modules():
        names = [name for name in timm.list_models(module=family) if not name.startswith("test_")]
        yield f"timm.{family}", Case({name: partial(timm.create_model, name) for name in names})


def torchvision_cases():
    families = defaultdict(dict)
    for name in torchvision.models.list_models():
        builder = torchvision.models.get_model_builder(name)
        has_backbone = ".detection." in builder.__module__ or ".segmentation." in builder.__module__
        options = {"weights_backbone": None} if has_backbone else {}
        families[builder.__module__.replace(".models", "")][name] = partial(builder, weights=None, **options)
    for family, builders in sorted(families.items()):
        inputs = VIDEO if ".video." in family else IMAGE * 2 if ".optical_flow." in family else IMAGE
        yield family, Case(builders, ("float32[1, 3, h, w]",) if ".detection." in family else inputs)


def diffusers_cases():
    def case(name, inputs, **config):
        return f"diffusers.{name}", Case({name: lambda: getattr(diffusers, name)(**config)}, inputs)

    def blocks(down, up=None, count=3):
        kinds = {"down_block_types": (down,) * count} | ({"up_block_types": (up,) * count} if up else {})
        return kinds | {"block_out_channels": (32,) * count, "layers_per_block": 1}

    text, frames = "float32[b, 7, 32]", "float32[b, 4, 2, h, w]"
    crossed = blocks("CrossAttnDownBlock2D", "CrossAttnUpBlock2D") | {"cross_attention_dim": 32}
    coder = blocks("DownEncoderBlock2D", "UpDecoderBlock2D")
    heads = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 1, "in_channels": 4}
    small = {"block_out_channels": (32, 32, 32), "layers_per_block": 1}
    yield case("UNet2DModel", (*IMAGE, STEP), **blocks("AttnDownBlock2D", "AttnUpBlock2D"))
    yield case("UNet2DConditionModel", (LATENT, STEP, text), **crossed)
    yield case(
        "UNet3DConditionModel",
        ("float32[1, 4, 2, h, w]", "int64[1]", "float32[1, 7, 32]"),
        **blocks("CrossAttnDownBlock3D", "CrossAttnUpBlock3D"),
        cross_attention_dim=32,
        attention_head_dim=8,
    )
    yield case(
        "UNetMotionModel",
        (frames, STEP, "float32[2*b, 7, 32]"),
        **blocks("CrossAttnDownBlockMotion", "CrossAttnUpBlockMotion"),
        cross_attention_dim=32,
    )
    yield case(
        "UNetSpatioTemporalConditionModel",
        ("float32[b, 2, 8, h, w]", STEP, "float32[b, 1, 32]", "float32[b, 3]"),
        **blocks("CrossAttnDownBlockSpatioTemporal", "CrossAttnUpBlockSpatioTemporal"),
        cross_attention_dim=32,
        num_attention_heads=2,
    )
    yield case(
        "ControlNetModel",
        (LATENT, STEP, text, "float32[b, 3, 8*h, 8*w]"),
        **blocks("CrossAttnDownBlock2D"),
        cross_attention_dim=32,
    )
    yield case("T2IAdapter", IMAGE, channels=[32, 32, 32], num_res_blocks=1)
    yield case("AutoencoderKL", IMAGE, **coder)
    yield case("VQModel", IMAGE, **coder)
    yield case("AutoencoderTiny", IMAGE)
    yield case(
        "AsymmetricAutoencoderKL",
        IMAGE,
        down_block_types=coder["down_block_types"],
        up_block_types=coder["up_block_types"],
        down_block_out_channels=(32,) * 3,
        up_block_out_channels=(32,) * 3,
    )
    yield case("AutoencoderKLTemporalDecoder", IMAGE, **blocks("DownEncoderBlock2D"))
    yield case(
        "AutoencoderDC",
        IMAGE,
        latent_channels=8,
        **{f"{part}_block_out_channels": (32, 32, 32) for part in ("encoder", "decoder")},
        **{f"{part}_layers_per_block": (1, 1, 1) for part in ("encoder", "decoder")},
    )
    yield case(
        "AutoencoderKLCogVideoX", ("float32[b, 3, 1, h, w]",), **blocks("CogVideoXDownBlock3D", "CogVideoXUpBlock3D", 4)
    )
    yield case("AutoencoderKLWan", ("float32[b, 3, 1, h, w]",), base_dim=8, num_res_blocks=1)
    yield case("AutoencoderKLFlux2", IMAGE, **coder | small)
    yield case("DiTTransformer2DModel", (LATENT, STEP, STEP), **heads)
    yield case(
        "PixArtTransformer2DModel",
        (LATENT, text, STEP),
        **heads,
        cross_attention_dim=32,
        use_additional_conditions=False,
    )
    yield case(
        "SD3Transformer2DModel",
        (LATENT, text, "float32[b, 8]", STEP),
        **heads,
        joint_attention_dim=32,
        caption_projection_dim=32,
        pooled_projection_dim=8,
    )
    yield case(
        "SanaTransformer2DModel",
        (LATENT, text, STEP),
        **heads,
        num_cross_attention_heads=2,
        cross_attention_head_dim=16,
        cross_attention_dim=32,
        caption_channels=32,
    )


class TooLarge(Exception):
    pass


def smallest(builders):
    """The name of the model with the fewest parameters. A build ends as soon as it has passed the best so far."""
    best, fewest, count = next(iter(builders)), float("inf"), 0
    if len(builders) == 1:
        return best

    def note(module, name, parameter):
        nonlocal count
        count += 0 if parameter is None else parameter.numel()
        if count >= fewest:
            raise TooLarge

    with torch.nn.modules.module.register_module_parameter_registration_hook(note):
        # Names with these words come first, so that most other builds end early.
        for name in sorted(builders, key=lambda name: not re.search("atto|nano|tiny|xs|small|_t|0|18", name)):
            # Some constructors read values, which the meta device lacks.
            for device in "meta", "cpu":
                count = 0
                with suppress(RuntimeError, TooLarge), torch.device(device), WithoutRandomWeights():
                    builders[name]()
                    best, fewest = name, count
                if count >= fewest:
                    break
    return best


class WithoutRandomWeights(TorchFunctionMode):
    """Zeros in place of random draws, which take most of a build's time and change no shape."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if re.search("(uniform|normal|erfinv)_$", getattr(function, "__name__", "")):
            return (args[0] if args else kwargs["tensor"]).detach().zero_()
        return function(*args, **(kwargs or {}))


def shapes_in(result):
    return [list(leaf.shape) for leaf in tree_leaves(result) if hasattr(leaf, "shape")]


def eager_shapes(model, case, sizes):
    """The shapes of eager's outputs, or None if it raises."""

    def real(text):
        fake = mt.spec(text)
        return torch.zeros([substitute(size, sizes) for size in fake.shape], dtype=getattr(torch, fake.dtype.name))

    try:
        return shapes_in(model(*map(real, case.inputs)))
    except Exception:
        return None


def shapes_match(ours, eager):
    """Whether the shapes are equal. An axis that values decide, such as a count of detections, matches any size."""
    axes = [pair for shapes in zip(ours, eager) for pair in zip(*shapes)]
    are_alike = list(map(len, ours)) == list(map(len, eager))
    return are_alike and all(size == real for size, real in axes if isinstance(size, int))


def compare_with_eager(report, model, case, eager):
    """Return what is wrong, and how many sizes the constraints accept and refuse. `eager` keeps eager's answers."""
    default = getattr(model, "pretrained_cfg", {}).get("input_size", (3, 224, 224))[1:]
    nearest = [(sizes["h"], sizes["w"]) for needed in report.requirements for sizes in needed.nearest]
    failing = [needed.counterexample for needed in report.requirements if needed.counterexample]
    nearest += [(sizes["h"], sizes["w"]) for sizes in failing]
    trials = [{"b": 1, "h": height, "w": width} for height, width in dict.fromkeys([*SIDES, default, *nearest])]
    most = 1 if sum(weight.numel() for weight in model.parameters()) > LARGE_MODEL else 2
    tried, wrong = {True: 0, False: 0}, []
    for sizes in trials:
        accepts = all(satisfies(Substitution(sizes), needed.test) for needed in report.requirements)
        if tried[accepts] >= most or sizes["h"] * sizes["w"] > 1024**2:
            continue
        tried[accepts] += 1
        key = "{b} {h} {w}".format(**sizes)
        if key not in eager:
            eager[key] = eager_shapes(model, case, sizes)
        if accepts != (eager[key] is not None):
            wrong.append(f"{'accepts' if accepts else 'refuses'} {sizes}")
        elif accepts and report.outputs_where is None:
            shapes = [[substitute(size, sizes) for size in shape] for shape in shapes_in(report.outputs)]
            if not shapes_match(shapes, eager[key]):
                wrong.append(f"gives {shapes} at {sizes}")
    return wrong, tried[True], tried[False]


class OutOfTime(BaseException):
    """No `except Exception` of a model's catches it."""


def out_of_time(*_):
    raise OutOfTime


@torch.no_grad()
def measure(case, earlier):
    """One row. The choice of the model and eager's answers are taken over from the `earlier` one."""
    name = earlier.get("model") or smallest(case.builders)
    row = {"model": name, "eager": earlier.get("eager", {}), "wrong": [], "constraints": ""}
    with WithoutRandomWeights():
        model = case.builders[name]().eval()
    started = time.process_time()
    signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS, 1)
    try:
        report = mt.check(model, *map(mt.spec, case.inputs))
        text = str(report)
    except OutOfTime:
        return row | {"verdict": "not finished", "seconds": MAX_SECONDS}
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    needs = [needed.text for needed in report.requirements]
    row |= {"verdict": report.verdict, "seconds": time.process_time() - started, "paths": report.path_count}
    row |= {"constraints": joined(needs) if needs else "", "text": text[:3000]}
    if report.verdict != "undecided":
        row["wrong"], row["accepted"], row["refused"] = compare_with_eager(report, model, case, row["eager"])
    return row


def misses_a_goal(row):
    is_long = len(row["constraints"]) > LONGEST_TEXT or row["seconds"] > LONGEST_SECONDS
    return row["verdict"] != "ok" or bool(row["wrong"]) or is_long


def print_totals(rows):
    decided = [row for row in rows if row["verdict"] in ("ok", "fault")]
    short = [row for row in decided if len(row["constraints"]) <= LONGEST_TEXT]
    seconds = [row["seconds"] for row in rows]
    print(f"{len(rows)} models; decided: {len(decided)}; wrong: {sum(bool(row['wrong']) for row in rows)}")
    accepted, refused = (sum(row[kind] for row in decided) for kind in ("accepted", "refused"))
    print(f"compared with eager at {accepted} sizes that are accepted and {refused} that are refused")
    print(f"decided, with constraints of at most {LONGEST_TEXT} characters: {len(short)}")
    slow = sum(time > LONGEST_SECONDS for time in seconds)
    print(
        f"CPU seconds: median {statistics.median(seconds):.2f}, most {max(seconds):.1f}; over {LONGEST_SECONDS}: {slow}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="of the families to check")
    parser.add_argument("--rows", type=Path, default=Path("build/image_sizes.json"), help="where rows are saved")
    parser.add_argument("--again", action="store_true", help="repeat the rows that met every goal too")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    signal.signal(signal.SIGPROF, out_of_time)
    options.rows.parent.mkdir(parents=True, exist_ok=True)
    rows = json.loads(options.rows.read_text()) if options.rows.exists() else {}
    cases = [*torchvision_cases(), *timm_cases(), *diffusers_cases()]
    for family, case in sorted(cases, key=lambda named: named[0] in rows):
        if re.search(options.pattern, family) and (options.again or family not in rows or misses_a_goal(rows[family])):
            try:
                row = rows[family] = measure(case, rows.get(family, {}))
            except Exception as error:
                print(f"{family}: no row: {error!r}"[:LONGEST_TEXT], flush=True)
                continue
            options.rows.write_text(json.dumps(rows))
            outcome = f"{row['verdict']} in {row['seconds']:.1f} s; {row['constraints'][:LONGEST_TEXT]}"
            print(f"{family} ({row['model']}): {outcome}", *[f"WRONG: {text}" for text in row["wrong"]], flush=True)
    print_totals(list(rows.values()))


if __name__ == "__main__":
    main()
