"""The environment variables of the script's process."""

from __future__ import annotations

import os

from ...runtime.disk_cache import FOLDER_VARIABLE
from ..network import services
from ..request import ScriptRequest
from ..scratch import Scratch

# Folders that compiled code writes to, or that Python imports from, past the redirection of files.
_PRIVATE_FOLDERS = ("TMPDIR", "HF_MODULES_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TRACKIO_DIR")


def environment_for(request: ScriptRequest, scratch: Scratch) -> dict[str, str]:
    """This process's, with trackers off, torchrun's variables for rank 0, and no real GPU for a run on the CPU."""
    # The script gets its own PYTHONPATH only once it is under the guard.
    own = {name: value for name, value in request.variables.items() if name != "PYTHONPATH"}
    variables = {**os.environ, **own, **services.variables(scratch.temporary), "PYTHONUNBUFFERED": "1"}
    variables |= dict.fromkeys(_PRIVATE_FOLDERS, str(scratch.temporary))
    variables[FOLDER_VARIABLE] = str(scratch.cache)
    # transformers would download kernels that are compiled for a real card.
    variables["USE_HUB_KERNELS"] = "NO"
    if request.card is None:
        variables["CUDA_VISIBLE_DEVICES"] = ""
    if request.world_size is not None:
        variables |= dict.fromkeys(("RANK", "LOCAL_RANK", "GROUP_RANK", "ROLE_RANK"), "0")
        variables |= dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), str(request.world_size))
        variables["LOCAL_WORLD_SIZE"] = str(request.world_size // request.nodes)
        variables |= {"GROUP_WORLD_SIZE": str(request.nodes), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
        variables |= {"TORCHELASTIC_RUN_ID": "none", "TORCHELASTIC_RESTART_COUNT": "0", "ROLE_NAME": "default"}
    return variables
