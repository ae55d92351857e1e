"""The dual state, and the view of it as one scalar constraint per element."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from alx._trees import PyTree, name_of, unpack
from alx.methods.protocol import Method

T = TypeVar("T")
Kind = Literal["at_most", "at_least", "equal_to", "between"]


class Clock(NamedTuple):
    """What is counted once per state."""

    examples: Array  # In the open window.
    examples_low: Array
    steps: Array  # Observations of which some element was taken in.
    skipped: Array


class Cells(NamedTuple):
    """What changes for each scalar constraint. `between` has two per element, on a trailing axis."""

    multiplier: Array
    memory: PyTree
    ledger: Array


class DualState(struct.PyTreeNode):
    """An immutable pytree with the multipliers of one constraint, or of an array of them.

    Make one with `init`, `at_most`, `at_least`, `equal_to` or `between`.

    Attributes:
        multiplier: λ, in the units of loss per unit of the constrained value. It is non-negative for
            `at_most` and `at_least`, and signed as in loss + λ·g for `equal_to` and `between`.
        bound: The bound of each element; for `between`, (low, high) on a trailing axis. To move it during
            training use `state.replace(bound=...)`.
        method: The dual rule, with its numeric settings as leaves.
        kind: The name of the function that made the state.
    """

    multiplier: Array
    bound: Array
    method: Method
    memory: PyTree  # The method's, for each cell.
    overlap: Array | None  # For `between`: the lesser of the two sides' multipliers, which cancels in λ.
    ledger: Array  # A packed `Ledger` for each cell.
    clock: Array  # A packed `Clock`.
    kind: Kind = struct.field(pytree_node=False)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the constrained value."""
        return self.multiplier.shape

    @property
    def penalty_coefficient(self) -> Array:
        """ρ, or 0 for a method whose penalty has no quadratic term."""
        return self.method.coefficient(self.memory)

    @property
    def skipped(self) -> Array:
        """How many observed elements were left out, for not being finite or for an index out of range."""
        return unpack(Clock, self.clock).skipped


def cells_of(state: DualState) -> Cells:
    multiplier = state.multiplier
    if state.overlap is not None:
        multiplier = jnp.maximum(jnp.stack([-multiplier, multiplier], -1), 0) + state.overlap[..., None]
    return Cells(multiplier, state.memory, state.ledger)


def with_cells(state: DualState, cells: Cells) -> DualState:
    multiplier, overlap = cells.multiplier, None
    if state.overlap is not None:
        multiplier, overlap = multiplier[..., 1] - multiplier[..., 0], multiplier.min(-1)
    return state.replace(multiplier=multiplier, overlap=overlap, memory=cells.memory, ledger=cells.ledger)


def per_cell(function: Callable[..., T], bound: Array) -> Callable[..., T]:
    """Map a function of one scalar constraint over all those of `bound`."""
    for _ in bound.shape:
        function = jax.vmap(function)
    return function


def to_cells(kind: Kind, array: Array) -> Array:
    """Repeat a per-element array for each side of the constraint."""
    return jnp.stack([array, array], -1) if kind == "between" else array


def violation_of(state: DualState, value: Array) -> Array:
    """The signed violation: positive means broken."""
    if state.kind == "between":
        return jnp.stack([state.bound[..., 0] - value, value - state.bound[..., 1]], -1)
    return state.bound - value if state.kind == "at_least" else value - state.bound


def _map_rows(function: Callable[..., Array], state: DualState, *others: DualState) -> DualState:
    fields = ("multiplier", "bound", "memory", "overlap", "ledger")
    trees = ({field: getattr(s, field) for field in fields} for s in (state, *others))
    return state.replace(**jax.tree.map(function, *trees))


def take_rows(state: DualState, index: Array | None) -> DualState:
    """The state of the given rows alone, or all of it for None."""
    if index is None:
        return state

    def take(leaf: Array) -> Array:
        rows = leaf.at[index].get(mode="clip")
        # Through a buffer of their own, or XLA repeats the read after `put_rows` and has to copy the state.
        return jnp.zeros_like(rows).at[jnp.arange(len(rows))].set(rows)

    return _map_rows(take, state)


def put_rows(state: DualState, index: Array, rows: DualState) -> DualState:
    """Write `rows` back. An index past the end is dropped."""
    written = _map_rows(lambda leaf, new: leaf.at[index].set(new, mode="drop"), state, rows)
    return written.replace(bound=state.bound)


def pair_up(duals: PyTree, values: PyTree, argument: str) -> tuple[list[tuple[str, DualState, Any]], Any]:
    """Each state of `duals` with its entry of `values` and a name for errors, and the tree's structure."""
    structure: Any
    states, structure = jax.tree.flatten_with_path(duals, is_leaf=lambda node: isinstance(node, DualState))
    for _, state in states:
        if not isinstance(state, DualState):
            raise TypeError(
                f"state must be a DualState or a pytree of them, but holds a {type(state).__name__}. "
                "Make one with alx.at_most, and note that observe returns (state, updated)."
            )
    try:
        entries = [None] * len(states) if values is None else structure.flatten_up_to(values)
    except ValueError as error:
        raise ValueError(
            f"{argument} must have one entry per constraint, as in {structure}, but got {jax.tree.structure(values)}."
        ) from error
    names = [f"{argument}[{name_of(path)}]" if path else argument for path, _ in states]
    return list(zip(names, (tidied(state) for _, state in states), entries, strict=True)), structure


def tidied(state: DualState) -> DualState:
    """Undo what `state.replace(bound=0.5)` does to a field's shape and dtype."""
    cells, dtype = state.ledger.shape[:-1], state.ledger.dtype
    shapes = {"bound": cells, "multiplier": cells[:-1] if state.kind == "between" else cells}
    for field, shape in shapes.items():
        value = getattr(state, field)
        if getattr(value, "shape", None) != shape or value.dtype != dtype:
            state = state.replace(**{field: jnp.broadcast_to(jnp.asarray(value, dtype), shape)})
    return state
