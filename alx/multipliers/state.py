"""The dual state: what it holds, and how it is read, edited and printed."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import DictKey
from jax.typing import ArrayLike

from alx import _checks, _trees
from alx._trees import PyTree, mapped
from alx.measurement.measurement import Measurement
from alx.methods.protocol import Method
from alx.multipliers import sides
from alx.multipliers.history import History, Summary
from alx.multipliers.sides import Bound, Kind, Schedules
from alx.multipliers.window import Clock, Window


class Rows(NamedTuple):
    """What a state holds for each element. For `between`, all but `history` have a trailing axis for the two sides.

    Attributes:
        multiplier: λ.
        bound: The bound. Where a side follows a schedule, `Shared.scheduled` overrides it.
        window: The observations since the last update.
        memory: What the method keeps for each multiplier.
        history: What the report needs of the element's values.
    """

    multiplier: Array
    bound: Array
    window: Window
    memory: PyTree
    history: History


class Shared(NamedTuple):
    """What a state holds once, however many elements it has.

    Attributes:
        method: The rule that updates λ, with its settings.
        scheduled: For each side, the present value of its schedule, or None if it has no schedule.
        clock: The counts of examples, steps and updates.
        memory: What the method keeps for all the multipliers together.
        summary: What the report needs of the run as a whole.
    """

    method: Method
    scheduled: tuple[Array | None, ...]
    clock: Clock
    memory: PyTree
    summary: Summary


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class DualState:
    """An immutable pytree with the multipliers of one constraint, or of an array of them.

    Make one with `init`, `at_most`, `at_least`, `equal_to` or `between`, and edit it with `replace`.

    Attributes:
        rows: The arrays that have an entry for each element.
        shared: The arrays that the elements share.
        kind: The name of the function that made the state.
        names: The label of each element, in row-major order, or None.
        schedules: For each side of the bound, the Optax schedule that moves it, or None.
        unset: The names of the method's settings that are None.
        is_wrapped: Whether the state is inside that of `constrained`, which then supplies its bound and method.
        is_rounded: Whether the bound came in a 16-bit type. It is for `constrained` to check, and is not saved.
    """

    rows: Rows
    shared: Shared
    kind: Kind
    names: tuple[str, ...] | None
    schedules: Schedules
    unset: tuple[str, ...]
    is_wrapped: bool = False
    is_rounded: bool = False

    @property
    def multiplier(self) -> Array:
        """λ, in loss per unit of g: at least 0 for `at_most` and `at_least`, else signed as in loss + λ·g."""
        return sides.net_multiplier(self.kind, self.rows.multiplier)

    @property
    def bound(self) -> Array:
        """The present bound of each element; for `between`, (low, high) on a trailing axis."""
        return sides.present_bound(self.kind, self.rows.bound, self.shared.scheduled)

    @property
    def method(self) -> Method:
        """The dual rule, with its settings."""
        return self.shared.method

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the constrained value."""
        return self.rows.bound.shape[:-1] if self.kind == "between" else self.rows.bound.shape

    @property
    def window(self) -> Window:
        """Each multiplier's open window, with its counts of `observations` and `updates`."""
        return self.rows.window

    @property
    def clock(self) -> Clock:
        """The whole state's counts of `steps`, `updates` and `skipped`, and the `examples` in its window."""
        return self.shared.clock

    @property
    def memory(self) -> PyTree:
        """What the method keeps for each multiplier."""
        return self.rows.memory

    @property
    def shared_memory(self) -> PyTree:
        """What the method keeps for all the multipliers together."""
        return self.shared.memory

    @property
    def history(self) -> History:
        """What the report needs of each element's recent values."""
        return self.rows.history

    @property
    def summary(self) -> Summary:
        """What the report needs of the run as a whole."""
        return self.shared.summary

    @property
    def penalty_coefficient(self) -> Array:
        """ρ, or 0 for a method that keeps no coefficient for each multiplier."""
        return self.method.coefficient(self.memory)

    @property
    def skipped(self) -> Array:
        """How many observed elements were left out, for not being finite or for an index out of range."""
        return self.clock.skipped

    def replace(
        self,
        *,
        multiplier: ArrayLike | None = None,
        bound: Bound | tuple[Bound, Bound] | None = None,
        method: Method | None = None,
    ) -> "DualState":
        """A copy with another λ, bound (for `between`, the pair) or method, from which training goes on."""
        state = self if bound is None and method is None else dataclasses.replace(self, is_wrapped=False)
        if bound is not None:
            state = with_bound(state, *sides.checked_bound(self.kind, sides.named_sides(self.kind, bound), self.shape))
        if method is not None:
            state = with_method(state, checked_method(method))
        if multiplier is not None:
            state = with_multiplier(state, sides.checked_multiplier("multiplier", self.kind, multiplier, self.shape))
        return state

    def tree_flatten(self) -> tuple[tuple[Rows, Shared], tuple[Any, ...]]:
        return (self.rows, self.shared), (self.kind, self.names, self.schedules, self.unset, self.is_wrapped)

    def tree_flatten_with_keys(self) -> tuple[tuple[tuple[DictKey, Any], ...], tuple[Any, ...]]:
        # Orbax matches leaves to a template by their paths, and lets None match any array. So that it refuses a state
        # that was built by other calls, the paths say the kind, the schedules, the method and its unset settings.
        unset = "".join(f"_no_{name}" for name in self.unset)
        scheduled = "".join(f"_scheduled{side}" for side, schedule in enumerate(self.schedules) if schedule)
        rows, shared = DictKey(self.kind + scheduled), DictKey(type(self.method).__name__ + unset)
        return ((rows, self.rows), (shared, self.shared)), self.tree_flatten()[1]

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, ...], children: tuple[Rows, Shared]) -> "DualState":
        return cls(*children, *static)

    def __repr__(self) -> str:
        leaves = jax.tree.leaves(self)
        if not leaves or _checks.is_traced(leaves) or not all(isinstance(x, jax.Array | np.ndarray) for x in leaves):
            return f"DualState({self.kind}, {self.rows}, {self.shared})"
        method, clock = self.method, self.clock
        settings = ", ".join(f"{_trees.name_of(path)}={_text(x)}" for path, x in jax.tree.leaves_with_path(method))
        lines = {
            "bound": _text(self.bound) + (", on a schedule" if any(self.schedules) else ""),
            "multiplier": _text(self.multiplier),
            "method": f"{type(method).__name__.lower()}({settings})",
            "counts": f"{clock.steps} observations, {clock.updates} updates, {clock.skipped} skipped",
        }
        title = f"DualState: {self.kind}" + (f", shape {self.shape}" if self.shape else "")
        return "\n".join([title, *(f"  {label:10}  {text}" for label, text in lines.items())])


def _text(array: ArrayLike) -> str:
    array = np.asarray(array)
    if array.size > 8:
        return f"{array.min():.6g} to {array.max():.6g}"
    return " ".join(np.array2string(array, separator=", ", formatter={"float_kind": "{:.6g}".format}).split())


def with_rows(state: DualState, **fields: Any) -> DualState:
    """The state with other values for some fields of `Rows`."""
    return dataclasses.replace(state, rows=state.rows._replace(**fields))


def with_shared(state: DualState, **fields: Any) -> DualState:
    """The state with other values for some fields of `Shared`."""
    return dataclasses.replace(state, shared=state.shared._replace(**fields))


def on_schedule(state: DualState) -> DualState:
    """The state with each scheduled bound at its value for the present number of updates."""
    return with_shared(state, scheduled=sides.scheduled_bounds(state.schedules, state.clock.updates, len(state.shape)))


def with_bound(state: DualState, bound: Array, schedules: Schedules) -> DualState:
    return on_schedule(dataclasses.replace(with_rows(state, bound=bound), schedules=schedules))


def checked_method(method: Method) -> Method:
    """The method, with its numeric settings as arrays of its own."""
    if not isinstance(method, Method):
        raise TypeError(f"method must be a dual rule such as alx.methods.phr(), but got {method!r}.")
    return _trees.copy(jax.tree.map(lambda x: _checks.floats("method", x) if _trees.is_inexact(x) else x, method))


def initial_memory(kind: Kind, method: Method, multiplier: Array) -> PyTree:
    return mapped(lambda one: method.init(one, kind == "equal_to"), multiplier)(multiplier)


def with_method(state: DualState, method: Method) -> DualState:
    """Other settings of the same rule keep its memory. Another rule starts a memory of its own from the present λ."""
    fresh = initial_memory(state.kind, method, state.rows.multiplier), method.init_shared()
    kept = state.memory, state.shared_memory
    is_same_rule = type(method) is type(state.method) and _trees.paths(fresh) == _trees.paths(kept)
    memory, shared_memory = kept if is_same_rule else _trees.copy(fresh)
    state = with_shared(with_rows(state, memory=memory), method=method, memory=shared_memory)
    return dataclasses.replace(state, unset=unset_settings(method))


def unset_settings(method: Method) -> tuple[str, ...]:
    settings = jax.tree.leaves_with_path(method, is_leaf=lambda leaf: leaf is None)
    return tuple(_trees.name_of(path[-1:]) for path, leaf in settings if leaf is None)


def with_multiplier(state: DualState, multiplier: Array) -> DualState:
    """Where λ changes, each part of the memory that starts from λ, such as an integral, starts again from the new λ.

    Such a part is recognised by starting the method from two different multipliers, and seeing what differs.
    """
    fresh, other = (initial_memory(state.kind, state.method, start) for start in (multiplier, 2 * abs(multiplier) + 1))

    def restart(is_edited: Array, kept: PyTree, fresh: PyTree, other: PyTree) -> PyTree:
        return jax.tree.map(lambda k, f, o: jnp.where(is_edited & (f != o), f, k), kept, fresh, other)

    memory = mapped(restart, multiplier)(multiplier != state.rows.multiplier, state.memory, fresh, other)
    return with_rows(state, multiplier=multiplier, memory=memory)


def pair_up(duals: PyTree, values: PyTree, argument: str) -> tuple[list[tuple[str, DualState, Any]], Any]:
    """For each state in `duals`: a name for errors, the state, and its entry of `values`. Also the tree's structure."""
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
        found = jax.tree.map(lambda _: "...", values, is_leaf=lambda node: isinstance(node, Measurement))
        expected = structure.unflatten(["..."] * len(states))
        raise ValueError(f"{argument} must have one entry per constraint, as in {expected}, but is {found}.") from error
    names = [f"{argument}[{_trees.name_of(path)}]" if path else argument for path, _ in states]
    return list(zip(names, (state for _, state in states), entries, strict=True)), structure
