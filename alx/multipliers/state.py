"""The dual state: what it holds, and how it is read and edited."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from alx import _checks, _trees
from alx._trees import PyTree, mapped
from alx.methods.protocol import Method
from alx.multipliers import limits, packing
from alx.multipliers.describing import describe
from alx.multipliers.history import History, Summary
from alx.multipliers.sides import Kind, net_multiplier, side_multipliers
from alx.multipliers.window import Clock, Window

FORMAT = 2  # Of checkpoints. It covers every field of `Rows` and `Shared`, and their order.


class Rows(NamedTuple):
    """What a state holds for each element. For `between`, all but `history` have a further axis for the side."""

    multiplier: Array
    bound: Array
    window: Window
    memory: PyTree
    history: History


class Shared(NamedTuple):
    """What a state holds once."""

    method: Method
    clock: Clock
    memory: PyTree
    summary: Summary
    origin: Array  # A checksum of the settings that `constrained` was last given.


@dataclasses.dataclass(frozen=True)
class Form:
    """What is static in a state. It is one object, as each static field adds dispatch time to a jitted step."""

    layout: packing.Layout
    kind: Kind
    names: tuple[str, ...] | None
    schedules: tuple[optax.Schedule | None, ...]  # For each side, what moves its bound.


@functools.lru_cache(maxsize=256)
def _one_of_a_kind(form: Form) -> Form:
    """jit compares each state's form at every call, and is quick only if it is the same object."""
    return form


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False, slots=True)
class DualState:
    """An immutable pytree with the multipliers of one constraint, or of an array of them.

    Make one with `init`, `at_most`, `at_least`, `equal_to` or `between`. Read it through its properties, and
    edit it with `replace`; its leaves are packed for speed.
    """

    packed: packing.Packed
    form: Form = dataclasses.field(metadata={"static": True})

    @property
    def kind(self) -> Kind:
        """The name of the function that made the state."""
        return self.form.kind

    @property
    def names(self) -> tuple[str, ...] | None:
        """The label of each element, in row-major order, or None."""
        return self.form.names

    @property
    def multiplier(self) -> Array:
        """λ, in loss per unit of g: at least 0 for `at_most` and `at_least`, else signed as in loss + λ·g."""
        return net_multiplier(self.kind, self._read(self._slots[0].multiplier))

    @property
    def bound(self) -> Array:
        """The present bound of each element; for `between`, (low, high) on a trailing axis."""
        stored, schedules = self._read(self._slots[0].bound), self.form.schedules
        return limits.scheduled(stored, schedules, self.clock.updates) if any(schedules) else stored

    @property
    def method(self) -> Method:
        """The dual rule, with its settings."""
        return self._read(self._slots[1].method)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the constrained value."""
        return self.packed[self._slots[0].multiplier.array].shape[:-1]

    @property
    def window(self) -> Window:
        """Each multiplier's open window, with its counts of `observations` and `updates`."""
        return self._read(self._slots[0].window)

    @property
    def clock(self) -> Clock:
        """The whole state's counts of `steps`, `updates` and `skipped`, and the `examples` in its window."""
        return self._read(self._slots[1].clock)

    @property
    def memory(self) -> PyTree:
        """What the method remembers of each multiplier."""
        return self._read(self._slots[0].memory)

    @property
    def shared_memory(self) -> PyTree:
        """What the method remembers of them all together."""
        return self._read(self._slots[1].memory)

    @property
    def history(self) -> History:
        """What the report needs of each element's recent values."""
        return self._read(self._slots[0].history)

    @property
    def summary(self) -> Summary:
        """What the report needs of the run as a whole."""
        return self._read(self._slots[1].summary)

    @property
    def penalty_coefficient(self) -> Array:
        """ρ, or 0 for a method whose penalty has no quadratic term."""
        return self.method.coefficient(self.memory)

    @property
    def skipped(self) -> Array:
        """How many observed elements were left out, for not being finite or for an index out of range."""
        return self._read(self._slots[1].clock.skipped)

    def replace(self, *, multiplier: Any = None, bound: Any = None, method: Method | None = None) -> "DualState":
        """A copy with another λ, bound (for `between`, the pair) or method, from which training goes on."""
        schedules, (rows, shared) = self.form.schedules, parts_of(self)
        if bound is not None:
            stored, schedules = limits.checked(self.kind, limits.named(self.kind, bound), self.shape)
            rows = rows._replace(bound=stored)
        if method is not None:
            rows, shared = _with_method(self.kind, rows, shared, checked_method(method))
        if multiplier is not None:
            sides = side_multipliers(self.kind, limits.multiplier("multiplier", self.kind, multiplier, self.shape))
            rows = _with_multiplier(self.kind, rows, shared.method, sides)
        return state_of(self.kind, rows, shared, self.names, schedules)

    def __repr__(self) -> str:
        return describe(self)

    @property
    def _slots(self) -> Any:
        return self.form.layout.record

    def _read(self, slots: PyTree) -> Any:
        return packing.unpack(slots, self.packed)


def state_of(kind: Kind, rows: Rows, shared: Shared, names: Any, schedules: Any) -> DualState:
    # A checkpointer that saves leaves by name, as Orbax does, then refuses another format, kind or method.
    label = f"format{FORMAT}_{kind}_{type(shared.method).__name__}"
    label += "" if shared.method.max_multiplier is None else "_capped"
    shape = rows.bound.shape[:-1] if kind == "between" else rows.bound.shape
    packed, layout = packing.pack(label, rows, shared, shape)
    return DualState(packed, _one_of_a_kind(Form(layout, kind, names, schedules)))


def parts_of(state: DualState) -> tuple[Rows, Shared]:
    rows, shared = packing.unpack(state.form.layout.record, state.packed)
    return rows._replace(bound=state.bound), shared


def with_parts(state: DualState, rows: Rows, shared: Shared) -> DualState:
    return state_of(state.kind, rows, shared, state.names, state.form.schedules)


def rule_of(state: DualState) -> Method:
    """The method, without reading its numeric settings: for its class and its static fields."""
    return state.form.layout.record[1].method


def checked_method(method: Any) -> Method:
    if not isinstance(method, Method):
        raise TypeError(f"method must be a dual rule such as alx.methods.phr(), but got {method!r}.")
    return jax.tree.map(lambda leaf: _checks.floats("method", leaf) if _trees.is_inexact(leaf) else leaf, method)


def first_memory(kind: Kind, method: Method, multiplier: Array) -> PyTree:
    return mapped(lambda one: method.init(one, kind == "equal_to"), multiplier)(multiplier)


def _with_method(kind: Kind, rows: Rows, shared: Shared, method: Method) -> tuple[Rows, Shared]:
    """New settings keep the memory. Another rule starts one of its own from the present λ."""
    fresh = first_memory(kind, method, rows.multiplier), method.init_shared()
    kept = rows.memory, shared.memory
    alike = type(method) is type(shared.method) and len({jax.tree.structure(fresh), jax.tree.structure(kept)}) == 1
    memory, shared_memory = kept if alike else fresh
    return rows._replace(memory=memory), shared._replace(method=method, memory=shared_memory)


def _with_multiplier(kind: Kind, rows: Rows, method: Method, multiplier: Array) -> Rows:
    """Whatever part of the memory starts from λ, such as an integral, starts again from the new λ."""
    fresh, of_another = (first_memory(kind, method, start) for start in (multiplier, 2 * abs(multiplier) + 1))

    def restart(edited: Array, kept: PyTree, fresh: PyTree, of_another: PyTree) -> PyTree:
        return jax.tree.map(lambda k, f, a: jnp.where(edited & (f != a), f, k), kept, fresh, of_another)

    memory = mapped(restart, multiplier)(multiplier != rows.multiplier, rows.memory, fresh, of_another)
    return rows._replace(multiplier=multiplier, memory=memory)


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
    names = [f"{argument}[{_trees.name_of(path)}]" if path else argument for path, _ in states]
    return list(zip(names, (state for _, state in states), entries, strict=True)), structure
