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


def play_around(point: Vector) -> Vector:
    """The change in each parameter that the constraints' own arithmetic could hide."""
    return abs(point) * (ARITHMETIC * float(jnp.finfo(point.dtype).eps))


def unmet_parts(linear: Linearization, residuals: Vector, rounding: Array, play: Callable[[], Vector]) -> Array:
    """For each part of the residuals, whether its worst row is further out than `rounding` and `play` explain.

    A row is excused only by the play of the parameters that it reads. A broken row with no normal has no excuse.
    `play` is called only for a part that rounding does not explain.
    """
    rows = linear.split(violated(linear, distances(linear, residuals)))
    worst = jnp.stack([abs(part).max() for part in rows.parts])
    stranded = linear.split((abs(violated(linear, linear.rows(residuals))) > 0) & ~(linear.inverse_norms > 0))

    def examine(search: tuple[Array, Array]) -> tuple[Array, Array]:
        pending, unmet = search
        index = jnp.argmax(pending)
        chosen = Vector([(index == i) & (abs(part) == worst[i]) for i, part in enumerate(rows.parts)])
        normal = linear.step(linear.transpose(linear.rows(where(chosen, each(jnp.sign, rows), 0))))
        allowed = rounding + ratio(abs(normal).dot(play()), normal.norm())
        return pending.at[index].set(False), unmet.at[index].set(worst[index] > allowed)

    suspects = worst > rounding
    _, unmet = lax.while_loop(lambda search: search[0].any(), examine, (suspects, suspects))
    return unmet | jnp.stack([part.any() for part in stranded.parts])
