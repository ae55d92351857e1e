"""When a window closes."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from alx import _checks
from alx._replicas import AxisName
from alx.multipliers.sums import Sum, exact_count


class Cadence(NamedTuple):
    on: Array
    examples: Sum  # What this process has to count before an update.
    valid: Array  # False if a traced setting would have been refused.


def _count(name: str, value: Any) -> tuple[Any, Any]:
    """A scalar in a type wide enough for `exact_count`, and whether it is finite."""
    count = _checks.scalar(name, value)
    if not _checks.is_traced(count):
        count = count.astype(np.float64)
    elif count.dtype.itemsize < 4:
        count = count.astype(_checks.default_float())
    if jnp.issubdtype(count.dtype, jnp.integer):
        return count, np.True_
    return count, _checks.require(abs(count) < np.inf, name, value, "finite")


def batch_examples(num_examples: Any) -> Sum:
    """The examples behind an observation; NaN if it is traced and not finite."""
    count, _ = _count("num_examples", num_examples)
    _checks.require(count > 0, "num_examples", num_examples, "above 0 when a violation is given")
    return exact_count(count)


def cadence_of(update_examples: Any, world_size: Any, axis_name: AxisName) -> Cadence:
    limit, valid = _count("update_examples", update_examples)
    world, world_is_finite = _count("world_size", world_size)
    valid &= world_is_finite
    valid &= _checks.require((limit <= 0) | (world > 0), "world_size", world_size, "above 0 with a cadence")
    if axis_name is not None:
        expected = "1 with axis_name, which already sums num_examples over replicas"
        valid &= _checks.require(world == 1, "world_size", world_size, expected)
    if _checks.is_traced((limit, world)):
        # Whole numbers stay integers, which float32 could not hold exactly.
        limit, world = (x if _checks.is_traced(x) else int(x) for x in (limit, world))
        world = jnp.where(world > 0, world, 1)
        with jax.numpy_dtype_promotion("standard"):
            limit, world = (jnp.asarray(x, jnp.result_type(limit, world)) for x in (limit, world))
    elif world <= 0:
        world = 1
    return Cadence(jnp.asarray(limit > 0), exact_count(-(-limit // world)), jnp.asarray(valid))
