"""A record of many small arrays, held in a few. Every leaf of a state adds dispatch time to a jitted step."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from alx._trees import PyTree

Packed = dict[str, Array]
HALF = 16  # Bits. A float32 holds each half of an int32 exactly.
COUNTS = jnp.int16, jnp.int32


@dataclass(frozen=True)
class Slot:
    """Where a leaf is kept: in which array, and from where on its last axis. A count may be `halved` into floats."""

    array: str
    start: int
    shape: tuple[int, ...]
    halved: str | None  # The count's own dtype, if it is.

    def read(self, packed: Packed) -> Array:
        array, size = packed[self.array], math.prod(self.shape)
        part = array[..., self.start : self.start + size]
        if self.halved:
            low = array[..., self.start + size : self.start + 2 * size]
            part = (part.astype("int32") << HALF | low.astype("int32")).astype(self.halved)
        return part.reshape(array.shape[:-1] + self.shape)


@dataclass(frozen=True)
class Layout:
    """A record's structure, with a slot for each leaf, and the names of the arrays that have a row per element."""

    structure: Any
    slots: tuple[Slot, ...]
    by_row: tuple[str, ...]

    @functools.cached_property
    def record(self) -> PyTree:
        return self.structure.unflatten(self.slots)


def pack(label: str, rows: PyTree, shared: PyTree, shape: tuple[int, ...]) -> tuple[Packed, Layout]:
    """Join leaves of one dtype. Those of `rows` lead with `shape`. `label` begins the name of each array."""
    leaves, structure = jax.tree.flatten((rows, shared))
    count = len(jax.tree.leaves(rows))
    groups: dict[str, list[Array]] = {}
    slots = []
    for i, leaf in enumerate(map(jnp.asarray, leaves)):
        lead = shape if i < count else ()
        halved = leaf.dtype.name if not lead and leaf.dtype in COUNTS else None  # So a scalar constraint is one array.
        flat = leaf.reshape(*lead, math.prod(leaf.shape[len(lead) :]))
        parts = [half.astype(float) for half in _halves(flat.astype("int32"))] if halved else [flat]
        name = f"{label}_{'rows' if lead else 'shared'}_{_dtype_name(parts[0].dtype)}"
        group = groups.setdefault(name, [])
        slots.append(Slot(name, sum(part.shape[-1] for part in group), leaf.shape[len(lead) :], halved))
        group += parts
    by_row = tuple(dict.fromkeys(slot.array for slot in slots[:count])) if shape else ()
    packed = {name: jnp.concatenate(group, -1, group[0].dtype) for name, group in groups.items()}
    return packed, Layout(structure, tuple(slots), by_row)


def unpack(slots: PyTree, packed: Packed) -> PyTree:
    """Any part of `Layout.record`, with its arrays in place of its slots."""
    return jax.tree.map(lambda slot: slot.read(packed), slots)


def _halves(count: Array) -> tuple[Array, Array]:
    return count >> HALF, count & (2**HALF - 1)


def _dtype_name(dtype: Any) -> str:
    """The same with and without x64, so that a checkpoint opens under either."""
    return "float" if dtype == jnp.result_type(float) else str(dtype)
