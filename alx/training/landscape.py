"""A model and its constraints, as functions of the move from where training ended."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from alx._trees import PyTree, is_inexact
from alx.diagnostics import rule
from alx.measurement import statistics
from alx.measurement.measurement import Measurement, part_of
from alx.measurement.uncertainty import interval
from alx.multipliers.state import DualState, pair_up
from alx.projection.gauss_newton import least_step
from alx.training.whole import on_all_data


class Sides(NamedTuple):
    """Every way in which a bound can be broken, as flat arrays. A side's excess is sign·(value − bound)."""

    constraint: Any
    element: Any  # Among those of all the constraints.
    sign: Any
    bound: Any
    room: Any  # How far it is to the opposite side.
    tolerance: Any


class Point(NamedTuple):
    move: PyTree
    values: list[Measurement]
    excess: Any  # For each side; −∞ where nothing was measured, and ∞ where the value is not finite.


class Landscape:
    """It compiles `values_fn` once. `start` and `data` are not compiled in."""

    def __init__(
        self,
        start: PyTree,
        values_fn: Callable[..., PyTree],
        duals: PyTree,
        tolerances: list[Any],
        confidence: float | None = None,
        mask: Any = None,
        batches: Iterable[PyTree] | None = None,
    ) -> None:
        self.start, self.passes = jax.device_put(start), 0
        self.entries, self.structure = pair_up(duals, None, "The result of values_fn")
        self.alpha = None if confidence is None else rule.alpha_of(duals, confidence)
        self.sides = _sides([state for _, state, _ in self.entries], tolerances)
        whole, self.data = on_all_data(values_fn, duals, batches)

        def measure(params: PyTree, data: Any, part: int) -> tuple[list[Measurement], Array, Array]:
            values = whole(params, data)
            if confidence is not None:
                values = [_part(name, m, part) for (name, _, _), m in zip(self.entries, values, strict=True)]
            if part == statistics.STEERING:
                values = [m.replace(value=_guide(m)) for m in values]
            flat = [rule.values_of(name, state, m) for (name, state, _), m in zip(self.entries, values, strict=True)]
            value, measured = (jnp.concatenate([x.ravel() for x in column]) for column in zip(*flat, strict=True))
            return values, value, measured

        def step(move: PyTree, start: PyTree, data: Any, rows: Any, pull: float) -> Any:
            def linearised(move: PyTree) -> Array:
                element, sign, excess = rows
                soft = measure(_moved(start, move), data, statistics.STEERING)[1][element]
                return excess + sign * (soft - lax.stop_gradient(soft))

            return least_step(move, None, linearised, mask=mask, toward=optax.tree.scale(1 - pull, move)).update

        self._measure, self._step = jax.jit(measure, static_argnames="part"), jax.jit(step)

    def origin(self) -> Point:
        return self.at(jax.tree.map(lambda x: jnp.zeros_like(x, _wide(x)), self.start))

    def params(self, move: PyTree) -> PyTree:
        return _moved(self.start, move)

    def at(self, move: PyTree) -> Point:
        """One pass over the data."""
        self.passes += 1
        values, value, measured = jax.device_get(self._measure(self.params(move), self.data, part=statistics.JUDGING))
        sides = self.sides
        end = value[sides.element].astype(float)
        if self.alpha is not None:
            low, high = (ends[sides.element] for ends in self._intervals(values, self.alpha))
            # An interval that cannot fit is no guide. The sample's own value is still brought inside.
            end = np.where(high - low < sides.room, np.where(sides.sign > 0, high, low), end)
        excess = np.where(np.isfinite(end), sides.sign * (end - sides.bound), np.inf)
        return Point(move, values, np.where(measured[sides.element], excess, -np.inf))

    def step(self, point: Point, chosen: Any, aim: Any, pull: float = 0.0) -> PyTree:
        """The shortest step that takes the chosen sides `aim` inside; with a `pull` of 1, the nearest to the start."""
        self.passes += 1
        counted, sides = np.isfinite(point.excess), self.sides
        rows = sides.element, sides.sign * counted, np.where(counted, point.excess + aim, 0)
        return self._step(point.move, self.start, self.data, [column[chosen] for column in rows], pull)

    def _intervals(self, values: list[Measurement], alpha: float) -> Any:
        ends = []
        for (name, state, _), m in zip(self.entries, values, strict=True):
            if m.standard_error is not None and m.standard_error.any():
                raise ValueError(
                    f"{name} has a standard_error, which no longer holds once the model is moved to suit the same "
                    "sample. Use alx.mean(per_example_values), whose rows finish can split."
                )
            found = interval(m, alpha, name)
            ends.append(found if m.index is None else 2 * [rule.values_of(name, state, m)[0]])
        return np.concatenate([np.reshape(pair, (2, -1)) for pair in ends], 1)


def _part(name: str, measured: Measurement, which: int) -> Measurement:
    if measured.edited:
        raise ValueError(f"{name} was changed with replace, so its rows cannot be split. Return the rate as it comes.")
    if measured.tally is None:
        return measured
    return part_of(measured, which)


def _guide(measured: Measurement) -> Array:
    """The smooth value whose gradient says which way to go."""
    if measured.tally is not None and measured.tally.sharp is not None and not measured.edited:
        return statistics.evaluate(measured.tally.replace(soft=measured.tally.sharp))[1]
    return measured.value if measured.surrogate is None else measured.surrogate


def _wide(leaf: Any) -> Any:
    return jnp.float64 if jnp.result_type(leaf) == jnp.float64 else jnp.float32


@jax.jit
def _moved(start: PyTree, move: PyTree) -> PyTree:
    """In the dtypes of `start`, so that what is measured is what is returned. Integers stay as they are."""
    return jax.tree.map(lambda x, d: (x.astype(d.dtype) + d).astype(x.dtype) if is_inexact(x) else x, start, move)


def _sides(states: list[DualState], tolerances: list[Any]) -> Sides:
    found, first = [], 0
    for number, (state, tolerance) in enumerate(zip(states, tolerances, strict=True)):
        bound = np.asarray(state.bound, float)
        floor, ceiling = bound.reshape(-1, 2).T if state.kind == "between" else 2 * [bound.ravel()]
        room = np.inf if state.kind in ("at_most", "at_least") else ceiling - floor
        # Unless told otherwise, go inside wherever there is an inside.
        allowed = np.ravel(rule.tolerance_of(state, tolerance)) * ((room == 0) | (tolerance is not None))
        for sign, end, lacking in ((-1.0, floor, "at_most"), (1.0, ceiling, "at_least")):
            if state.kind != lacking:
                found.append(np.broadcast_arrays(number, first + np.arange(len(end)), sign, end, room, allowed))
        first += len(floor)
    return Sides(*map(np.concatenate, zip(*found, strict=True)))
