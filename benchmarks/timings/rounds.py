"""How a script is timed: it sets its tensors up and returns a function, whose second call counts."""

from functools import wraps

import metatensor as mt
from metatensor.torch import function
from metatensor.tracing.dispatch import current


def timed(script):
    """Make a script a workload: a function of the same arguments that returns a breakdown."""

    def two_rounds(arguments):
        call, recorder = script(**arguments), current()
        call()
        start = len(recorder.tape)
        call()
        recorder.set_steady_step(start)

    @wraps(script)
    def estimate(**arguments):
        return mt.estimate_memory(function(lambda: two_rounds(arguments))).at()

    return estimate
