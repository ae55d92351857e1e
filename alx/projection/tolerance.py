"""Whether residuals count as zero. No rule here has a unit, of the parameters or of the constraints."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from alx._numerics import ratio
from alx.projection.active_set import violated
from alx.projection.geometry import distances
from alx.projection.linear import Linearization
from alx.projection.vectors import Vector, each, where

ARITHMETIC = 64  # The units of rounding that evaluating a constraint may lose.


def play_around(point: Vector, direction: Vector) -> Array:
    """The move along `direction` that the constraints' own arithmetic could hide, times the direction's length."""
    return abs(direction * point).sum() * (ARITHMETIC * float(jnp.finfo(point.dtype).eps))


def unmet_parts(linear: Linearization, residuals: Vector, rounding: Array, play: Callable[[Vector], Array]) -> Array:
    """For each part of the residuals, whether its worst row is further out than `rounding` and `play` explain.

    `play` is taken along the row's normal, so only the parameters that a row reads excuse it. A broken row with no
    normal has no excuse.
    """
    rows = linear.split(violated(linear, distances(linear, residuals)))
    worst = jnp.stack([abs(part).max() for part in rows.parts])
    stranded = linear.split((abs(violated(linear, linear.rows(residuals))) > 0) & ~(linear.inverse_norms > 0))

    def examine(search: tuple[Array, Array]) -> tuple[Array, Array]:
        pending, unmet = search
        index = jnp.argmax(pending)
        chosen = Vector([(index == i) & (abs(part) == worst[i]) for i, part in enumerate(rows.parts)])
        normal = linear.transpose(linear.rows(where(chosen, each(jnp.sign, rows), 0)))
        allowed = rounding + ratio(linear.bound(play, normal), normal.norm())
        return pending.at[index].set(False), unmet.at[index].set(worst[index] > allowed)

    suspects = worst > rounding
    # The condition keeps XLA from hoisting the body of a loop that seldom runs.
    search = lambda: lax.while_loop(lambda search: search[0].any(), examine, (suspects, suspects))[1]  # noqa: E731
    unmet = lax.cond(suspects.any(), search, lambda: suspects)
    return unmet | jnp.stack([part.any() for part in stranded.parts])
