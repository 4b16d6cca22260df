"""The beta distribution, without SciPy.

Every verdict needs it. Importing `scipy.special` and NumPy takes 0.43 s of CPU time, and a whole
two-case run takes 0.67 s without them (Python 3.14, SciPy 1.18). Tests compare it with SciPy.
"""

import math

_TINY = 1e-300
_PRECISION = 1e-12
_MAX_ITERATIONS = 100


def compute_beta_cdf(x: float, a: float, b: float) -> float:
    """Return P(X <= x) for X ~ Beta(a, b)."""
    if not 0 < x < 1:
        return float(x >= 1)
    if x > (a + 1) / (a + b + 2):  # the continued fraction converges slowly above this x
        return 1 - _compute_lower_tail(1 - x, b, a)
    return _compute_lower_tail(x, a, b)


def compute_beta_quantile(probability: float, a: float, b: float) -> float:
    """Invert the CDF by Newton's method, with bisection when a step leaves the bracket."""
    low, high, x = 0.0, 1.0, a / (a + b)
    for _ in range(_MAX_ITERATIONS):
        excess = compute_beta_cdf(x, a, b) - probability
        low, high = (low, x) if excess > 0 else (x, high)
        if abs(excess) < 1e-9 or high - low < _PRECISION:
            break
        x -= excess * x * (1 - x) / max(_compute_kernel(x, a, b), _TINY)
        if not low < x < high:
            x = (low + high) / 2
    return x


def _compute_kernel(x: float, a: float, b: float) -> float:
    """Return the density at `x`, multiplied by x(1 - x)."""
    log_beta = math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)
    return math.exp(a * math.log(x) + b * math.log1p(-x) - log_beta)


def _compute_lower_tail(x: float, a: float, b: float) -> float:
    """Evaluate the incomplete beta function's continued fraction by Lentz's method."""
    fraction, c, d, step, term = 1.0, 1.0, 0.0, 0.0, 0
    while abs(step - 1) > _PRECISION:
        term += 1
        m = term // 2
        numerator = -(a + m) * (a + b + m) if term % 2 else m * (b - m)
        coefficient = numerator * x / ((a + term - 1) * (a + term))
        d = 1 / (1 + coefficient * d or _TINY)
        c = 1 + coefficient / c or _TINY
        step = c * d
        fraction *= step
    return _compute_kernel(x, a, b) / (a * fraction)
