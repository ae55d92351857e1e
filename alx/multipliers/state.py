"""The dual state: what it holds, and how it is read, edited and printed."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from alx import _arrays, _checks
from alx._arrays import PyTree, mapped
from alx.measurement.measurement import Measurement
from alx.methods.protocol import Method
from alx.multipliers import sides
from alx.multipliers.history import History, Summary
from alx.multipliers.sides import Bound, Kind, Schedules
from alx.multipliers.window import Clock, Window

ROW_FIELDS = "side_multiplier", "stored_bound", "window", "memory", "history"  # These have an entry for each element.


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=(*ROW_FIELDS, "method", "shared_memory", "clock", "summary", "scheduled", "signature"),
    meta_fields=("kind", "names", "schedules", "is_wrapped"),
)
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class DualState:
    """An immutable pytree with the multipliers of one constraint, or of an array of them.

    Make one with `init`, `at_most`, `at_least`, `equal_to` or `between`, and edit it with `replace`. For `between`, the
    first four attributes have a trailing axis for its two sides.

    Attributes:
        side_multiplier: λ for each side of each element.
        stored_bound: The bound of each side that follows no schedule.
        window: Each multiplier's open window, with its counts of `observations` and `updates`.
        memory: What the method keeps for each multiplier.
        history: What the report needs of each element's recent values.
        method: The rule that updates λ, with its settings.
        shared_memory: What the method keeps for all the multipliers together.
        clock: The whole state's counts of `steps`, `updates` and `skipped`, and the `examples` in its window.
        summary: What the report needs of the run as a whole.
        scheduled: For each side, the present value of its schedule, or None if it has no schedule.
        signature: A dict with one key and no array. The key names the calls that built the state, so that a checkpoint
            does not restore into a state that was built by other calls.
        kind: The name of the function that made the state.
        names: The label of each element, in row-major order, or None.
        schedules: For each side, the Optax schedule that moves its bound, or None.
        is_wrapped: Whether the state is inside that of `constrained`, which then supplies its bound and method.
        is_rounded: Whether the bound came in a 16-bit type, which `constrained` refuses. It is not in the pytree.
    """

    side_multiplier: Array
    stored_bound: Array
    window: Window
    memory: PyTree
    history: History
    method: Method
    shared_memory: PyTree
    clock: Clock
    summary: Summary
    scheduled: tuple[Array | None, ...]
    signature: dict[str, None]
    kind: Kind
    names: tuple[str, ...] | None
    schedules: Schedules
    is_wrapped: bool = False
    is_rounded: bool = dataclasses.field(default=False, init=False)

    @property
    def multiplier(self) -> Array:
        """λ, in loss per unit of g: at least 0 for `at_most` and `at_least`, else signed as in loss + λ·g."""
        return sides.net_multiplier(self.kind, self.side_multiplier)

    @property
    def bound(self) -> Array:
        """The present bound of each element; for `between`, (low, high) on a trailing axis."""
        return sides.present_bound(self.kind, self.stored_bound, self.scheduled)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the constrained value."""
        return self.stored_bound.shape[:-1] if self.kind == "between" else self.stored_bound.shape

    @property
    def penalty_coefficient(self) -> Array:
        """ρ for a method that stores one, such as `phr`. It is 0 for the others, and for `auto`, whose ρ varies."""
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
        given = {} if bound is None else sides.named_sides(self.kind, bound)
        if given:
            state = with_bound(state, *sides.checked_bound(self.kind, given, self.shape))
        if method is not None:
            state = with_method(state, checked_method(method))
        if multiplier is not None:
            state = with_multiplier(state, sides.checked_multiplier("multiplier", self.kind, multiplier, self.shape))
        return noting_rounding(state, given, otherwise=self.is_rounded)

    def __repr__(self) -> str:
        leaves = jax.tree.leaves(self)
        if not leaves or _checks.is_traced(leaves) or not all(isinstance(x, jax.Array | np.ndarray) for x in leaves):
            return f"DualState({vars(self)})"
        method, clock = self.method, self.clock
        settings = ", ".join(f"{_arrays.name_of(path)}={_text(x)}" for path, x in jax.tree.leaves_with_path(method))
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


def signature_of(kind: Kind, schedules: Schedules, method: Method) -> dict[str, None]:
    """Such as "at_most_PID_no_max_multiplier". It lists unset settings, since Orbax matches None to any array."""
    scheduled = [f"scheduled{side}" for side, schedule in enumerate(schedules) if schedule]
    settings = jax.tree.leaves_with_path(method, is_leaf=lambda leaf: leaf is None)
    unset = [f"no_{_arrays.name_of(path[-1:])}" for path, leaf in settings if leaf is None]
    return {"_".join([kind, *scheduled, type(method).__name__, *unset]): None}


def noting_rounding(state: DualState, given: dict[str, Bound], otherwise: bool = False) -> DualState:
    """Set `is_rounded` by the types in which the bounds were `given`, or to `otherwise` if none was."""
    is_rounded = any(getattr(bound, "dtype", None) in (jnp.bfloat16, jnp.float16) for bound in given.values())
    object.__setattr__(state, "is_rounded", is_rounded if given else otherwise)
    return state


def on_schedule(state: DualState) -> DualState:
    """The state with each scheduled bound at its value for the present number of updates."""
    scheduled = sides.scheduled_bounds(state.schedules, state.clock.updates, len(state.shape))
    return dataclasses.replace(state, scheduled=scheduled)


def with_bound(state: DualState, bound: Array, schedules: Schedules) -> DualState:
    signature = signature_of(state.kind, schedules, state.method)
    return on_schedule(dataclasses.replace(state, stored_bound=bound, schedules=schedules, signature=signature))


def checked_method(method: Method) -> Method:
    """The method, with its numeric settings as arrays of its own."""
    if not isinstance(method, Method):
        raise TypeError(f"method must be a dual rule such as alx.methods.phr(), but got {method!r}.")
    return _arrays.copy(jax.tree.map(lambda x: _checks.floats("method", x) if _arrays.is_inexact(x) else x, method))


def initial_memory(kind: Kind, method: Method, multiplier: Array) -> PyTree:
    return mapped(lambda one: method.init(one, kind == "equal_to"), multiplier)(multiplier)


def with_method(state: DualState, method: Method) -> DualState:
    """Other settings of the same rule keep its memory. Another rule starts a memory of its own from the present λ."""
    fresh = initial_memory(state.kind, method, state.side_multiplier), method.init_shared()
    kept = state.memory, state.shared_memory
    is_same_rule = type(method) is type(state.method) and _arrays.paths(fresh) == _arrays.paths(kept)
    memory, shared_memory = kept if is_same_rule else _arrays.copy(fresh)
    signature = signature_of(state.kind, state.schedules, method)
    return dataclasses.replace(state, method=method, memory=memory, shared_memory=shared_memory, signature=signature)


def with_multiplier(state: DualState, multiplier: Array) -> DualState:
    """Where λ changes, each part of the memory that starts from λ, such as an integral, starts again from the new λ.

    Such a part is recognised by starting the method from two different multipliers, and seeing what differs.
    """
    fresh, other = (initial_memory(state.kind, state.method, start) for start in (multiplier, 2 * abs(multiplier) + 1))

    def restart(is_edited: Array, kept: PyTree, fresh: PyTree, other: PyTree) -> PyTree:
        return jax.tree.map(lambda k, f, o: jnp.where(is_edited & (f != o), f, k), kept, fresh, other)

    memory = mapped(restart, multiplier)(multiplier != state.side_multiplier, state.memory, fresh, other)
    return dataclasses.replace(state, side_multiplier=multiplier, memory=memory)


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
    names = [f"{argument}[{_arrays.name_of(path)}]" if path else argument for path, _ in states]
    paired = list(zip(names, (state for _, state in states), entries, strict=True))
    for name, state, entry in paired:
        if state.names and isinstance(entry, Measurement) and np.size(entry.names) == len(state.names):
            given = np.ravel(entry.names).astype(str)
            if np.isin(given[given != state.names], state.names).any():
                raise ValueError(f"{name} has the order {given}, but its state has {state.names}. Use the same names=.")
    return paired, structure
