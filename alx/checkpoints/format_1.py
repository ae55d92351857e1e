"""Format 1, of alx 0.1: its layout, and its upgrade to format 2."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import serialization

from alx._arrays import PyTree, edit_nodes
from alx.checkpoints.format_2 import Saved, saved_method, upgraded_projection
from alx.methods.auto import Auto
from alx.multipliers.sides import least_side, side_multipliers, value_of
from alx.multipliers.state import DualState
from alx.projection.transformations import ProjectionState
from alx.wrappers.constrained import SearchState

# A dual state's `ledger` and `clock` were each one array, with these fields along the last axis.
LEDGER = (
    *("window_sum", "window_sum_low", "window_size", "window_size_low", "typical_weight", "observations", "updates"),
    *("updated_at", "misses", "last", "mean", "spread", "jitter", "streak", "swings", "peak", "least", "since_least"),
    *("past_mean", "past_size", "past_multiplier"),
)
CLOCK = ("examples", "examples_low", "steps", "skipped")
AUTO_MEMORY = 15  # The number of floats that the old `auto` kept for each multiplier. The present rule uses none.
PROJECTION = (
    *("residual", "steps", "skipped", "unconverged", "binding", "unmet", "altered", "step_length", "fingerprint"),
    "inner_state",
)


def template(like: PyTree) -> PyTree:
    """What Orbax needs to restore a checkpoint of format 1."""

    def earlier(state: DualState | ProjectionState | SearchState) -> PyTree:
        if isinstance(state, SearchState):
            return state.inner_state
        if isinstance(state, ProjectionState):
            return template({name: getattr(state, name) for name in PROJECTION})
        sides = state.stored_bound.shape
        return {
            "multiplier": jnp.zeros(state.shape),
            "bound": state.stored_bound,
            "method": saved_method(state),
            "memory": jnp.zeros((*sides, AUTO_MEMORY)) if isinstance(state.method, Auto) else state.memory,
            "overlap": jnp.zeros(state.shape) if state.kind == "between" else None,
            "ledger": jnp.zeros((*sides, len(LEDGER))),
            "clock": jnp.zeros((*state.clock.steps.shape, len(CLOCK))),
        }

    return edit_nodes(like, (DualState, ProjectionState, SearchState), earlier)


def upgraded_dual(like: DualState, saved: Saved) -> Saved:
    """The fields of format 2 that are still used. The kind and the method's name were not saved, and are `like`'s."""
    if (saved["overlap"] is not None) != (like.kind == "between"):
        raise ValueError("Of the checkpoint and the state to restore into, only one was made by between.")
    kind, bound = like.kind, jnp.asarray(saved["bound"])
    ledger, clock = _unpacked(LEDGER, saved["ledger"]), _unpacked(CLOCK, saved["clock"])
    multiplier = side_multipliers(kind, jnp.asarray(saved["multiplier"]))
    if kind == "between":  # It saved the net multiplier, and how much the two sides had in common.
        multiplier += jnp.asarray(saved["overlap"])[..., None]

    def greatest(field: str) -> Any:
        return ledger[field].reshape(*clock["steps"].shape, -1).max(-1)

    window = {
        "total": {"high": ledger["window_sum"], "low": ledger["window_sum_low"]},
        "size": ledger["window_size"].astype(jnp.int32) + ledger["window_size_low"].astype(jnp.int32),
        "typical_weight": ledger["typical_weight"],
        **{field: ledger[field].astype(jnp.int32) for field in ("observations", "updates", "updated_at")},
    }
    # Format 1 kept violations for each side, where format 2 keeps values for each element.
    latest, mean = (value_of(kind, bound, ledger[field]) for field in ("last", "mean"))
    spread, roughness, misses = (least_side(kind, ledger[field]) for field in ("spread", "jitter", "misses"))
    history = {
        **{"latest": latest, "change": 0 * latest, "roughness": roughness, "level": mean, "mean": mean},
        "wander": spread / 10,  # Its mean spanned 100 observations at most, and must not pass for a longer one.
        **{"spread": spread, "price": saved["multiplier"], "misses": misses},
    }
    zero = jnp.zeros_like(clock["steps"])
    counts = {"steps": clock["steps"], "updates": greatest("updates"), "skipped": clock["skipped"], "losses": zero}
    rows = {"multiplier": multiplier, "bound": bound, "window": window, "memory": saved["memory"], "history": history}
    shared = {
        "method": saved["method"],
        "clock": {"examples": {"high": clock["examples"], "low": clock["examples_low"]}, "loss": zero}
        | {name: count.astype(jnp.int32) for name, count in counts.items()},
        "memory": None,
        "summary": {"peak": zero, "cumulative": {"high": zero}, "reach": greatest("peak"), "one_class": zero},
    }
    return {"format": 2, kind: {type(like.method).__name__: {"rows": rows, "shared": shared}}}


def _unpacked(names: tuple[str, ...], packed: Any) -> Saved:
    return dict(zip(names, jnp.unstack(jnp.asarray(packed), axis=-1), strict=True))


def upgraded_wrapper(like: ProjectionState | SearchState, saved: Saved) -> Saved:
    """A wrapper's state in the present format. One that is in it already is returned as it is."""
    if isinstance(like, SearchState):
        if "round" in saved:
            return saved
        # Format 1 had the optimizer's state alone, so the run goes on with a first outer iteration.
        first = like.round.first(like.round.rho.shape[-1])
        first = jax.tree.map(lambda new, old: jnp.broadcast_to(new, old.shape), first, like.round)
        return {"round": serialization.to_state_dict(first), "inner_state": saved}
    if set(saved) != set(PROJECTION):
        return upgraded_projection(saved)
    # Format 1 had one residual and one status for all the constraints together, and no names for them.
    status = np.where(saved["unmet"] > 0, 2, np.asarray(saved["binding"], np.int32))
    table = like.roster
    return upgraded_projection(saved) | {
        "roster": {
            "text": table.text if isinstance(table.text, jax.Array) else jnp.zeros_like(table.text),
            "residuals": jnp.full_like(table.residuals, saved["residual"][..., None]),
            "statuses": jnp.full_like(table.statuses, status[..., None]),
        },
    }
