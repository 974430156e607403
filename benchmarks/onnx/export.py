"""Export thirty small models of timm and transformers, with random weights, by both of PyTorch's exporters.

Files that exist are kept. It needs timm and onnxscript.

    python -m benchmarks.onnx.export FOLDER
"""

import sys
import warnings
from pathlib import Path

import torch

# Each with the arguments that make it small, and the side of its example image.
TIMM = {
    "test_resnet": ({}, 64),
    "test_efficientnet": ({}, 64),
    "test_efficientnet_gn": ({}, 64),
    "test_convnext": ({}, 64),
    "test_byobnet": ({}, 64),
    "test_nfnet": ({}, 64),
    "test_mambaout": ({}, 64),
    "test_vit": ({"img_size": 64, "depth": 2}, 64),
    "test_vit3": ({"img_size": 64, "depth": 1, "dynamic_img_size": True}, 64),
    "tf_mobilenetv3_small_minimal_100": ({}, 64),
    "densenet121": ({"block_config": (1, 1, 1), "growth_rate": 8}, 64),
    "lcnet_035": ({}, 64),
    "test_efficientnet_evos": ({}, 64),
    "swin_tiny_patch4_window7_224": ({"img_size": 56, "depths": (2, 1), "num_heads": (1, 2), "embed_dim": 16}, 56),
    "pvt_v2_b0": ({"depths": (1, 1, 1, 1)}, 64),
}
SMALL = dict(hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=64)
TEXT = dict(SMALL, vocab_size=100, max_position_embeddings=40)
DECODER = dict(TEXT, num_key_value_heads=1, use_cache=False)
TRANSFORMERS = {
    "bert": TEXT,
    "roberta": TEXT,
    "distilbert": dict(TEXT, hidden_dim=64),
    "albert": dict(TEXT, embedding_size=16),
    "mpnet": TEXT,
    "deberta-v2": dict(TEXT, relative_attention=True, position_buckets=8, pos_att_type=["c2p", "p2c"]),
    "gpt2": dict(TEXT, use_cache=False),
    "opt": dict(TEXT, ffn_dim=64, word_embed_proj_dim=32, use_cache=False),
    "llama": DECODER,
    "mistral": dict(DECODER, sliding_window=8),
    "t5": dict(vocab_size=100, d_model=32, d_kv=16, d_ff=64, num_layers=1, num_heads=2, use_cache=False),
    "vit": dict(SMALL, image_size=64),
    "dinov2": dict(SMALL, image_size=64, patch_size=16),
    "segformer": dict(depths=[1] * 4, hidden_sizes=[8] * 4, num_attention_heads=[1] * 4),
    "wav2vec2": dict(SMALL, conv_dim=[16] * 7, num_conv_pos_embeddings=16, num_conv_pos_embedding_groups=2),
}


class FirstOutput(torch.nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs)))[0]


def images(side):
    return torch.randn(2, 3, side, side), {0: "batch", 2: "height", 3: "width"}


def built(name):
    """The model, and for each input by name an example and the names of its free axes."""
    if name in TIMM:
        import timm

        options, side = TIMM[name]
        return timm.create_model(name, num_classes=10, **options), {"pixels": images(side)}
    import transformers

    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name, **TRANSFORMERS[name]))
    model = model.encoder if name == "t5" else model
    if model.main_input_name == "pixel_values":
        inputs = {"pixel_values": images(64)}
    elif model.main_input_name == "input_values":
        inputs = {"input_values": (torch.randn(2, 4000), {0: "batch", 1: "samples"})}
    else:
        tokens, axes = torch.randint(3, 100, (2, 12)), {0: "batch", 1: "sequence"}
        inputs = {"input_ids": (tokens, axes), "attention_mask": (torch.ones_like(tokens), axes)}
    return FirstOutput(model, list(inputs)), inputs


def export(name, dynamo, path):
    torch.manual_seed(0)
    model, inputs = built(name)
    examples = tuple(example for example, _ in inputs.values())
    if dynamo:
        shapes = tuple(dict.fromkeys(axes, torch.export.Dim.AUTO) for _, axes in inputs.values())
        options = {"dynamic_shapes": (shapes,) if isinstance(model, FirstOutput) else shapes, "verbose": False}
    else:
        options = {"dynamic_axes": {key: axes for key, (_, axes) in inputs.items()}, "opset_version": 17}
    with torch.no_grad():
        torch.onnx.export(model.eval(), examples, path, input_names=list(inputs), dynamo=dynamo, **options)


def main(folder):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for exporter in "torchscript", "dynamo":
        for name in *TIMM, *TRANSFORMERS:
            if not (path := Path(folder, f"{name}.{exporter}.onnx")).exists():
                try:
                    with warnings.catch_warnings(action="ignore"):
                        export(name, exporter == "dynamo", path)
                except Exception as error:
                    print(f"{path.name} cannot be exported: {error!r:.200}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
