"""The findings that are particular to `auto`. Each names the setting, or the change, to try."""

from collections.abc import Iterator

import numpy as np

from alx.diagnostics.verdicts import Numbers
from alx.methods.auto import Auto, Shared, ceiling, reference
from alx.methods.learned import Network
from alx.multipliers.state import DualState

AT_CEILING = 0.8  # The share of its ceiling from which λ counts as held there. The ceiling moves with each reading.


def _auto_of(state: DualState) -> tuple[Auto, Shared] | None:
    """The state's `auto` and its shared memory, if it has been in use. Under L-BFGS another rule takes its place."""
    method, shared = state.method, state.shared_memory
    if isinstance(method, Network):
        method, shared = method.size, shared.size
    return (method, shared) if isinstance(method, Auto) and shared.updates > 0 else None


def gradient_ratio(state: DualState) -> float:
    """The size of the loss's gradient over that of the constraint's, or 0 if no gradient has been read."""
    found = _auto_of(state)
    return float(found[1].gradient_scale / found[1].unit) if found and found[1].unit > 0 else 0.0


def allowance(state: DualState) -> Numbers:
    """How far outside its bound `auto` still holds each element. It is 0 once the approach is over."""
    found = _auto_of(state)
    sides = reference(state.memory, found[1]) if found else np.zeros(state.shape)
    return abs(np.asarray(sides)).reshape(*state.shape, -1).max(-1)


def advice(state: DualState) -> str:
    """What to add to the finding that a bound is unmet, or "" for another method, or a λ at the user's cap."""
    found, size = _auto_of(state), abs(np.asarray(state.side_multiplier, float))
    if not found or size.max() >= (np.inf if state.method.max_multiplier is None else state.method.max_multiplier):
        return ""
    method, shared = found
    more = f"alx.methods.auto(gain={3 * float(method.gain):.3g})"
    if shared.steepest_slope == 0:
        return f" On values alone, auto has to guess how large λ must be: train with alx.value_and_grad, or try {more}."
    limit = method.gain * ceiling(shared, state.side_multiplier != 0)
    if size.any() and np.sqrt(np.mean(size[size > 0] ** 2)) >= AT_CEILING * limit:
        return f" The multiplier is held back by auto's ceiling. If the bound can be met, {more} raises the ceiling."
    return f" To push harder, try {more}."


def findings(state: DualState, violated: Numbers, tolerance: Numbers) -> Iterator[str]:
    """The finding about a whole state, given which of its elements are `violated`."""
    if (found := _auto_of(state)) and np.any(tightening := violated & (allowance(state) > tolerance)):
        yield (
            f"the bound is still being tightened: for now auto allows a violation of "
            f"{np.max(allowance(state)[tightening]):.3g}. Train for longer, or shorten the approach with "
            f"alx.methods.auto(approach_steps={int(found[1].updates) // 2})."
        )
