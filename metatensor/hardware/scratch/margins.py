"""How much scratch a call may really take on the CPU, where the processor and the threads are not those modelled.

These are generous allowances. They only choose the calls that are worth measuring.
"""

from __future__ import annotations

from ...core.dtypes import HALVES
from ...core.operators import Family
from ...core.tape import Call
from ...core.trees import layouts_in
from ..fusion import FUSED_KERNEL
from .registry import MODELS

# Common operators that have no model because they hold nothing. Any other without a model may hold something.
_WITHOUT_SCRATCH = frozenset(
    """
    _fused_adagrad _fused_adam _fused_adamw _fused_sgd _local_scalar_dense _to_copy all any argmax bernoulli cat clone
    constant_pad_nd copy embedding fill full_like gather gelu hardtanh index_select masked_fill mse_loss_backward
    new_full new_ones new_zeros nll_loss_backward ones_like pow repeat select_backward slice_backward stack zero
    zeros_like
    """.split()  # noqa: SIM905
)
# oneDNN pads channels to blocks of up to this many.
_CHANNEL_BLOCK = 16
# What one thread's tiles and partial sums take at most.
_THREAD_BYTES = 1 << 20


def most_scratch(call: Call, modelled: int, threads: int) -> int:
    """For a call whose sizes are plain numbers. It is 0 if the call is known to hold nothing."""
    operator = call.operator.member or call.operator.root
    operands = layouts_in((call.args, call.kwargs))
    nbytes = sum(int(layout.nbytes) for layout in (*operands, *call.layouts))
    if operator is FUSED_KERNEL:
        return 0
    if operator.family is Family.CONVOLUTION:
        return 2 * modelled + _convolution_margin(call, nbytes, threads)
    if operator.family is Family.RECURRENT:
        return 2 * modelled + 8 * nbytes + threads * _THREAD_BYTES
    if operator.is_product and call.layouts[0].dtype in HALVES:
        # The sums may be kept in float32.
        return modelled + 2 * int(call.layouts[0].nbytes) + threads * min(2 * nbytes, _THREAD_BYTES)
    if modelled:
        return modelled + (threads - 1) * min(modelled, _THREAD_BYTES)
    is_known = operator.name in MODELS or operator.promotion is not None or operator.stem in _WITHOUT_SCRATCH
    return 0 if is_known or not operands else 2 * nbytes


def _convolution_margin(call: Call, nbytes: int, threads: int) -> int:
    """Padded copies of all its tensors, and for each thread one sample's patches and the weight's gradient."""
    input, weight = call.argument("input"), call.argument("weight")
    output = call.argument("grad_output") if call.operator.stem == "convolution_backward" else call.layouts[0]
    channels = max(min(input.shape[1], output.shape[1], _CHANNEL_BLOCK), 1)
    window = weight.numel // max(weight.shape[0] * weight.shape[1], 1)
    features = input if call.argument("transposed") else output
    positions = features.numel // max(features.shape[0] * features.shape[1], 1)
    patches = weight.shape[1] * window * positions * input.dtype.itemsize
    return int(2 * nbytes * _CHANNEL_BLOCK // channels + threads * (patches + weight.nbytes))
