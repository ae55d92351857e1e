"""Finding and naming the states inside a pytree of duals or an optimizer state."""

from collections.abc import Iterator
from typing import Any

from alx._trees import PyTree, name_of, nodes
from alx.multipliers.state import DualState
from alx.projection.state import ProjectionState
from alx.wrappers.constrained import ConstrainedState

State = DualState | ConstrainedState | ProjectionState


def named_states(tree: PyTree) -> dict[str, State]:
    """Every state of alx in `tree`. A dual state is named by its path among the duals."""
    found: dict[str, State] = {}
    for name, state in _walk(tree):
        taken = (name if n == 1 else f"{name}_{n}" for n in range(1, len(found) + 2))
        found[next(candidate for candidate in taken if candidate not in found)] = state
    if not found:
        raise ValueError(
            f"duals_or_opt_state holds no state of alx; got a {type(tree).__name__}. "
            "Pass a DualState, a pytree of them, or the state of constrained or projected."
        )
    return found


def _walk(tree: PyTree) -> Iterator[tuple[str, State]]:
    kinds: Any = (DualState, ConstrainedState, ProjectionState)
    for path, state in nodes(tree, kinds):
        if isinstance(state, DualState):
            yield name_of(path) or "constraint", state
            continue
        if isinstance(state, ConstrainedState):
            yield from _walk(state.duals)
        yield "constrained" if isinstance(state, ConstrainedState) else "projection", state
        yield from _walk(state.inner_state)
