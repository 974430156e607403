"""Random numbers. They have eager's distributions, but not its sequence."""

from __future__ import annotations

import hashlib
import math
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from .registry import Array, float_info, generator, kernel, require_values, scipy_special, widened, working_dtype


def _row(names: str, draw: Callable[..., Array], skips: int = 0) -> None:
    """Register a random kernel. `draw` takes the generator, the result, and the arguments after the first `skips`."""
    kernel(*names.split())(lambda out, *args, **_: draw(generator.get(), out, *args[skips:]))


def _uniform(rng: np.random.Generator, out: Array, low: float = 0.0, high: float = 1.0) -> Array:
    if working_dtype(out.dtype).kind == "c":
        return rng.uniform(low, high, out.shape) + 1j * rng.uniform(low, high, out.shape)
    drawn = np.asarray(rng.uniform(low, high, out.shape)).astype(out.dtype)
    # Rounding to a narrow type must not reach the upper end.
    return np.where(drawn == high, low, widened(drawn))


def _normal(rng: np.random.Generator, out: Array, mean: Any = 0.0, std: Any = 1.0, *_: Any) -> Array:
    require_values(widened(np.asarray(std)) >= 0, "a standard deviation cannot be negative")
    unit: Array = rng.standard_normal(out.shape)
    if working_dtype(out.dtype).kind == "c":
        unit = (unit + 1j * rng.standard_normal(out.shape)) / math.sqrt(2)
    return mean + std * unit


def _integers(rng: np.random.Generator, out: Array, *ends: Any) -> Array:
    low, high = (0, None, *[end for end in ends if not isinstance(end, list)])[-2:]
    if high is None:
        is_float = working_dtype(out.dtype).kind == "f"
        high = (
            2 ** (float_info(out.dtype).nmant + 1) if is_float else 2 if out.dtype == bool else np.iinfo(out.dtype).max
        )
    return rng.integers(low or 0, int(high), out.shape)


def _multinomial(rng: np.random.Generator, out: Array, weights: Array, count: int, replacement: bool = False) -> Array:
    rows = np.atleast_2d(weights).astype(float)
    require_values(np.isfinite(rows) & (rows >= 0), "the weights must be finite and not negative")
    require_values(rows.sum(-1) > 0, "the weights sum to 0")
    return np.reshape([rng.choice(len(row), count, replacement, row / row.sum()) for row in rows], out.shape)


def _bernoulli(rng: np.random.Generator, out: Array, p: Any = 0.5) -> Array:
    chances = widened(np.asarray(p))
    require_values((chances >= 0) & (chances <= 1), "a probability must be from 0 to 1")
    return rng.random(out.shape) < chances


def _dropout(rng: np.random.Generator, out: Any, x: Array, p: float, train: bool | None) -> Any:
    if train is False:
        return x, True
    kept = rng.random(x.shape) >= p
    return widened(x) * kept * (1 / (1 - p) if p < 1 else 0), kept


def _dirichlet(rng: np.random.Generator, out: Array, concentration: Array, *_: Any) -> Array:
    drawn = rng.standard_gamma(widened(concentration))
    return drawn / np.sum(drawn, -1, keepdims=True)


_row("rand rand.generator rand_like rand_like.generator uniform", _uniform, 1)
_row("randn randn.generator randn_like randn_like.generator normal_functional", _normal, 1)
_row("normal.Tensor_Tensor normal.Tensor_float normal.float_Tensor normal.float_float", _normal)
_row("randint randint.low randint.generator randint.low_generator", _integers)
_row(
    "randint_like randint_like.low_dtype randint_like.Tensor randint_like.generator "
    "randint_like.low_generator_dtype random random.to random.from",
    _integers,
    1,
)
_row("randperm randperm.generator", lambda rng, out, n: rng.permutation(n))
_row("cauchy", lambda rng, out, median=0.0, sigma=1.0: median + sigma * rng.standard_cauchy(out.shape), 1)
_row("log_normal", lambda rng, out, mean=1.0, std=2.0: rng.lognormal(mean, std, out.shape), 1)
_row("exponential", lambda rng, out, lambd=1.0: rng.exponential(1 / lambd, out.shape), 1)
_row("geometric", lambda rng, out, p: rng.geometric(p, out.shape), 1)
_row("bernoulli.p bernoulli.Tensor", _bernoulli, 1)
_row("bernoulli", _bernoulli)
_row("poisson", lambda rng, out, rate, *_: rng.poisson(widened(rate)))
_row("binomial", lambda rng, out, count, p, *_: rng.binomial(count.astype(int), widened(p)))
_row("_standard_gamma", lambda rng, out, shape, *_: rng.standard_gamma(widened(shape)))
_row("_sample_dirichlet", _dirichlet)
_row("multinomial", _multinomial)
_row("native_dropout", _dropout)
kernel("native_dropout_backward")(lambda out, grad, mask, scale: widened(grad) * mask * scale)

# A mark, and then PCG64's state: two numbers of 128 bits, and whether it holds a spare one of 32 bits, and which.
_STATE = struct.Struct("<8s16s16s?I")
_MARK = b"PCG64\0\0\0"


@kernel("_get_random_state")
def get_random_state(out: Array) -> None:
    state: Any = generator.get().bit_generator.state
    wide = [state["state"][name].to_bytes(16, "little") for name in ("state", "inc")]
    out[:] = 0
    _STATE.pack_into(out, 0, _MARK, *wide, state["has_uint32"], state["uinteger"])


@kernel("_set_random_state")
def set_random_state(out: None, saved: Array, device: str) -> None:
    data = saved.tobytes()
    if len(data) < _STATE.size or not data.startswith(_MARK):
        # One of PyTorch's own states, from outside the trace. It serves as a seed.
        manual_seed(None, int.from_bytes(hashlib.sha256(data).digest()[:8], "little"), device)
        return
    _, position, increment, has_spare, spare = _STATE.unpack_from(data)
    generator.get().bit_generator.state = {
        "bit_generator": "PCG64",
        "state": {"state": int.from_bytes(position, "little"), "inc": int.from_bytes(increment, "little")},
        "has_uint32": int(has_spare),
        "uinteger": spare,
    }


@kernel("_manual_seed")
def manual_seed(out: None, seed: int, device: str) -> None:
    generator.get().bit_generator.state = np.random.PCG64(seed % 2**64).state


def _moved_quantile(below: Callable[[Array], Array], above: Callable[[Array], Array], shape: Array) -> Array:
    """Minus the slope of a distribution function in its `shape`, from the tail that is smaller and so more exact."""
    step = 1e-5 * np.minimum(shape, np.sqrt(shape))
    change = np.where(
        below(shape) < 0.5, below(shape - step) - below(shape + step), above(shape + step) - above(shape - step)
    )
    return change / (2 * step)


@kernel("_standard_gamma_grad")
def gamma_gradient(out: Array, shape: Array, sample: Array) -> Array:
    """How a sample moves with its distribution's shape, at a fixed quantile."""
    special, shape, x = scipy_special(), shape.astype(float), sample.astype(float)
    density = np.exp(special.xlogy(shape - 1, x) - x - special.gammaln(shape))
    moved = _moved_quantile(lambda a: special.gammainc(a, x), lambda a: special.gammaincc(a, x), shape)
    return np.nan_to_num(moved / density)


@kernel("_dirichlet_grad")
def dirichlet_gradient(out: Array, sample: Array, alpha: Array, total: Array) -> Array:
    """How a Dirichlet sample moves with `alpha`: by each share's beta distribution, over the other shares' sum."""
    special, x, alpha = scipy_special(), sample.astype(float), alpha.astype(float)
    beta = total - alpha
    density = np.exp(special.xlogy(alpha - 1, x) + special.xlog1py(beta - 1, -x) - special.betaln(alpha, beta))
    moved = _moved_quantile(lambda a: special.betainc(a, beta, x), lambda a: special.betainc(beta, a, 1 - x), alpha)
    return np.nan_to_num(moved / density / (1 - x))
