"""One kernel for the update of a small state.

On a CPU, XLA gives most scalar operations a kernel of their own, and an update has some two hundred. They cost a
fifth of a millisecond a step, and seconds to compile. XLA can instead compile a whole call as one kernel, as it does
for small loops. That kernel cannot hold a scatter, a callback or a collective, so it is asked for only where the update
is plain arithmetic on a single device. An XLA that does not know the request ignores it.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.experimental.xla_metadata import set_xla_metadata

from alx.multipliers.state import DualState

MOST_MULTIPLIERS = 64  # Beyond about this, separate kernels are as fast: they use vectors and threads.
ARITHMETIC = {
    *("abs", "add", "and", "argmax", "bitcast_convert_type", "broadcast_in_dim", "concatenate", "convert_element_type"),
    *("custom_jvp_call", "div", "eq", "exp", "ge", "gt", "integer_pow", "iota", "jit", "le", "log", "log1p", "lt"),
    *("max", "min", "mul", "ne", "neg", "not", "or", "pow", "reduce_max", "reduce_min", "reduce_or", "reduce_sum"),
    *("reshape", "select_n", "shift_left", "shift_right_arithmetic", "sign", "slice"),
    *("split", "sqrt", "square", "squeeze", "stack", "sub", "unstack"),
}


def is_one_cpu() -> bool:
    return jax.default_backend() == "cpu" and jax.device_count() == 1


def in_one_kernel(
    update: Callable[..., tuple[DualState, Array]], state: DualState, *args: Any
) -> tuple[DualState, Array]:
    """`update(state, *args)`, which must be jitted."""
    new, due = update(state, *args)
    if is_one_cpu() and state.bound.size <= MOST_MULTIPLIERS and _is_arithmetic(jax.make_jaxpr(update)(state, *args)):
        # Marking a result marks the call that made it.
        new = set_xla_metadata(new, xla_cpu_small_call=True, inlineable=False)
    return new, due


def _is_arithmetic(program: Any) -> bool:
    return all(
        step.primitive.name in ARITHMETIC and all(_is_arithmetic(p) for p in step.params.values() if hasattr(p, "eqns"))
        for step in program.eqns
    )
