"""Special functions. SciPy has most; the polynomials follow their recurrences."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from .pointwise import cast, overloads, row, special
from .registry import Array, kernel, scipy_special

_IN_SCIPY = {
    "erf": "erf",
    "erfc": "erfc",
    "erfinv": "erfinv",
    "lgamma": "gammaln",
    "digamma": "psi",
    "i0 special_modified_bessel_i0": "i0",
    "special_i1 special_modified_bessel_i1": "i1",
    "special_modified_bessel_k0": "k0",
    "special_modified_bessel_k1": "k1",
    "special_scaled_modified_bessel_k0": "k0e",
    "special_scaled_modified_bessel_k1": "k1e",
    **{f"special_bessel_{name}": name for name in ("j0", "j1", "y0", "y1")},
    **{f"special_{name}": name for name in ("entr", "erfcx", "i0e", "i1e", "log_ndtr", "ndtri")},
}
for _names, _name in _IN_SCIPY.items():
    row(_names, special(_name))
row("special_airy_ai", lambda x: scipy_special().airy(x)[0])
row("special_spherical_bessel_j0", lambda x: np.where(np.isinf(x), 0, np.sinc(x / np.pi)))
row("igamma", special("gammainc"), 2)
row("igammac", special("gammaincc"), 2)
row("special_zeta " + overloads("special_zeta", "self_scalar other_scalar"), special("zeta"), 2)
row("special_xlog1py " + overloads("special_xlog1py", "self_scalar other_scalar"), special("xlog1py"), 2)
row(overloads("xlogy", "Tensor Scalar_Self Scalar_Other"), special("xlogy"), 2)
row(
    "mvlgamma",
    lambda x, p: sum(scipy_special().gammaln(x - j / 2) for j in range(p)) + p * (p - 1) / 4 * math.log(math.pi),
)


@kernel("polygamma")
def polygamma(out: Array, n: int, x: Array) -> Array:
    return scipy_special().polygamma(n, cast(x, np.dtype(float)))


kernel("polygamma_")(lambda out, x, n: polygamma(out, n, x))

Step = Callable[[int, Array, Array, Array], Array]


def _polynomial(first: Callable[[Array], Array], step: Step, x: Array, degree: Array) -> Array:
    """Evaluate a recurrence of polynomials. `step` gives degree `k + 1` from `k`, `x` and the two before it."""
    x, degree = np.broadcast_arrays(x.astype(float), np.trunc(degree))
    before, now = np.ones_like(x), first(x)
    result = np.where(degree == 0, 1.0, 0.0)
    for k in range(1, int(degree[np.isfinite(degree)].max(initial=0)) + 1):
        result = np.where(degree == k, now, result)
        before, now = now, step(k, x, now, before)
    return result


def _chebyshev(slope: int, constant: int, shifted: bool, x: Array, degree: Array) -> Array:
    point = 2 * x - 1 if shifted else x
    return _polynomial(lambda x: slope * x + constant, lambda k, x, a, b: 2 * x * a - b, point, degree)


_FAMILIES = {
    "hermite_polynomial_h": partial(_polynomial, lambda x: 2 * x, lambda k, x, a, b: 2 * x * a - 2 * k * b),
    "hermite_polynomial_he": partial(_polynomial, lambda x: x, lambda k, x, a, b: x * a - k * b),
    "laguerre_polynomial_l": partial(
        _polynomial, lambda x: 1 - x, lambda k, x, a, b: ((2 * k + 1 - x) * a - k * b) / (k + 1)
    ),
    "legendre_polynomial_p": partial(
        _polynomial, lambda x: x, lambda k, x, a, b: ((2 * k + 1) * x * a - k * b) / (k + 1)
    ),
    **{
        f"{prefix}chebyshev_polynomial_{kind}": partial(_chebyshev, *first, bool(prefix))
        for prefix in ("", "shifted_")
        for kind, first in dict(t=(1, 0), u=(2, 0), v=(2, -1), w=(2, 1)).items()
    },
}
for _name, _function in _FAMILIES.items():
    row(f"special_{_name} " + overloads(f"special_{_name}", "x_scalar n_scalar"), _function, 2)
