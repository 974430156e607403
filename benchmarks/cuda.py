"""For anyone with a GPU: record real CUDA peaks beside our estimates, as JSON.

python -m benchmarks.cuda > comparison.json
"""

import gc
import json
import sys

import torch

import metatensor as mt
from benchmarks.accuracy import MODELS, STEPS, real_input


def compare(name, kind, options):
    build, spec = MODELS[name]
    options = dict(options)
    sizes = options.pop("sizes", {"batch": 32, "seq": 96})
    model, x = build().cuda(), real_input(spec, **sizes).cuda()
    at = mt.estimate_memory(kind(model, **options), mt.spec(f"{spec}@cuda")).at(**sizes)
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    kind(model, **options)(x)
    torch.cuda.synchronize()
    free, total = torch.cuda.mem_get_info()
    return {
        "step": f"{name} {kind.__name__} {options}",
        "sizes": sizes,
        "real": {
            "allocated": torch.cuda.max_memory_allocated(),
            "reserved": torch.cuda.max_memory_reserved(),
            "total": total - free,
        },
        "modelled": {
            **at.allocator()._asdict(),
            "total": at.total(),
            **{each.name: each.nbytes for each in at.overheads},
        },
    }


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("this comparison needs a CUDA device")
    card = {"card": torch.cuda.get_device_name(), "torch": torch.__version__, "cuda": torch.version.cuda}
    print(json.dumps({**card, "steps": [compare(*step) for step in STEPS]}, indent=2))
