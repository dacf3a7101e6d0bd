"""Turns a Python function of one row into a Program that both back ends run.

The function is called on stand-ins that note what is done to them. It may use operators, `abs`, `divmod`, common NumPy
or CuPy ufuncs, `numpy.where`, `numpy.clip`, `.astype`, `.view` and `.dtype`. Scalars and 0-d arrays that it mentions
become run-time arguments, so their values never cause a compilation; the one exception is `x ** 2`, a plain square.

Types and values are NumPy 2's, bit for bit wherever IEEE 754 defines the result. `exp`, `sin`, a float `power` and
their like may differ between back ends in the last few bits, and so may the sign and payload of a computed NaN.
Where NumPy's answer depends on the platform, or is an error that a GPU cannot raise, both back ends give this:

- A float cast to an integer saturates at the type's limits, and NaN gives 0.
- A negative integer power, or an integer's `reciprocal`, is the exact value rounded towards zero; a base of 0 gives 0.
- `minimum`, `maximum`, `fmin` and `fmax` of 0.0 and -0.0 give the second operand. `clip` is `maximum`, then `minimum`.
- A float raised to a scalar 2, 0.5 or -1 is its `square`, `sqrt` or `reciprocal`.
- bfloat16 is computed, and cast to, through float32.
- Any nonzero byte viewed as bool is True.
"""

from poolalgo.tracing.program import Program
from poolalgo.tracing.tracer import trace

__all__ = ["Program", "trace"]
