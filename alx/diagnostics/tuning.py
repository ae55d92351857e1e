"""The findings that are particular to `auto`. Each names the setting, or the change, to try."""

from collections.abc import Iterator

import numpy as np

from alx.diagnostics.verdicts import Numbers
from alx.methods.auto import Auto, Shared, reference, scale_and_ceiling
from alx.methods.learned import Network
from alx.multipliers.state import DualState

AT_CEILING = 0.8  # The share of its ceiling from which λ counts as held there. The ceiling moves with each reading.
UNLIKE = 500  # Two elements seem to be in different units if their prices and their spreads differ by this factor.


def _auto_of(state: DualState) -> tuple[Auto, Shared] | None:
    """The state's `auto` and its shared memory, even if it only sets the size of a network's multipliers."""
    method, shared = state.method, state.shared_memory
    if isinstance(method, Network):
        method, shared = method.size, shared.size
    return (method, shared) if isinstance(method, Auto) else None


def gradient_ratio(state: DualState) -> float:
    """The size of the loss's gradient over that of the constraint's, or 0 if no gradient has been read."""
    found = _auto_of(state)
    return float(found[1].gradient_ratio) if found and found[1].steepest_slope > 0 else 0.0


def allowance(state: DualState) -> Numbers:
    """How far outside its bound `auto` still holds each element. It is 0 once the approach is over."""
    found = _auto_of(state)
    return (
        abs(np.asarray(reference(state.memory, found[1]))).reshape(*state.shape, -1).max(-1) if found else np.zeros(())
    )


def advice(state: DualState) -> str:
    """What to add to the finding that a bound is unmet, or "" for another method, or a λ at the user's cap."""
    found, size = _auto_of(state), abs(np.asarray(state.side_multiplier, float))
    if not found or size.max() >= (np.inf if state.method.max_multiplier is None else state.method.max_multiplier):
        return ""
    method, shared = found
    more = f"alx.methods.auto(gain={3 * float(method.gain):.3g})"
    if shared.steepest_slope == 0:
        return f" On values alone, auto has to guess how large λ must be: train with alx.value_and_grad, or try {more}."
    active = (size * method.row_units(state.memory))[size > 0]
    ceiling = method.gain * scale_and_ceiling(shared, active.size, bound_rms=0.0, stall=0.0)[1]
    if active.size and np.sqrt(np.mean(active**2)) >= AT_CEILING * ceiling:
        return f" The multiplier is held back by auto's ceiling. If the bound can be met, {more} raises the ceiling."
    return f" To push harder, try {more}."


def findings(state: DualState, violated: Numbers, tolerance: Numbers) -> Iterator[str]:
    """The findings about a whole state, given which of its elements are `violated`."""
    if not (found := _auto_of(state)):
        return
    if np.any(tightening := violated & (allowance(state) > tolerance)):
        yield (
            f"the bound is still being tightened: for now auto allows a violation of "
            f"{np.max(allowance(state)[tightening]):.3g}. Train for longer, or shorten the approach with "
            f"alx.methods.auto(approach_steps={int(found[1].updates) // 2})."
        )
    if _has_unlike_units(state):
        yield (
            "its elements seem to be in very different units, and a bound of 0 does not show auto what they are. "
            "Some may be held too far inside. Split the state into one for each unit, or rescale the values."
        )


def _has_unlike_units(state: DualState) -> bool:
    """An element with a bound of 0 and a tiny price varies far more than the element with the greatest price."""
    history = state.history
    price, spread = abs(np.ravel(history.price)), np.hypot(history.noise, history.wander).ravel()
    leader, has_zero_bound = price.argmax(), (np.reshape(state.bound, (price.size, -1)) == 0).any(-1)
    dwarfs_it = (price > 0) & (UNLIKE * price < price[leader]) & (spread > UNLIKE * spread[leader])
    return bool(spread[leader] > 0 and np.any(dwarfs_it & (has_zero_bound | has_zero_bound[leader])))
