"""What `print(state)` shows."""

from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from alx import _checks
from alx._trees import name_of

if TYPE_CHECKING:
    from alx.multipliers.state import DualState


def describe(state: "DualState") -> str:
    leaves = jax.tree.leaves(state)
    if _checks.is_traced(leaves) or not all(isinstance(x, jax.Array | np.ndarray) and x.ndim for x in leaves):
        return f"DualState({state.kind}, {leaves})"
    method, clock = state.method, state.clock
    settings = ", ".join(f"{name_of(path)}={_text(leaf)}" for path, leaf in jax.tree.leaves_with_path(method))
    lines = {
        "bound": _text(state.bound) + (", on a schedule" if any(state.form.schedules) else ""),
        "multiplier": _text(state.multiplier),
        "method": f"{type(method).__name__.lower()}({settings})",
        "counts": f"{clock.steps} observations, {clock.updates} updates, {clock.skipped} skipped",
    }
    title = f"DualState: {state.kind}" + (f", shape {state.shape}" if state.shape else "")
    return "\n".join([title, *(f"  {label:10}  {text}" for label, text in lines.items())])


def _text(array: Any) -> str:
    if np.size(array) > 8:
        return f"{np.min(array):.6g} to {np.max(array):.6g}"
    text = np.array2string(np.asarray(array), separator=", ", formatter={"float_kind": "{:.6g}".format})
    return " ".join(text.split())
