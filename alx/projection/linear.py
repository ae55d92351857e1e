"""What the two ways of holding a Jacobian have in common."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from jax import Array

from alx.projection.vectors import Vector

FAR = 1e15  # A distance that stands for any greater one, and whose square is finite.


class Solution(NamedTuple):
    """The δ that minimises damping·‖δ‖² + ‖J(target + δ) + offset‖² over some working rows.

    With no damping it is the shortest δ among those that leave the least residual.
    """

    change: Vector
    multipliers: Vector  # A negative one marks a row that pulls the wrong way for an inequality.
    residual: Vector  # On the working rows.
    converged: Array


class Linearization(Protocol):
    """The Jacobian J at a point, with its rows scaled to about unit length.

    Steps are given in coordinates: those of any orthonormal basis of a space that holds the rows.
    """

    residuals: Vector  # At the point, as the user's functions returned them.
    inverse_norms: Vector  # One for each row; 0 for a row with no normal.
    is_inequality: Vector
    origin: Vector  # The coordinates of no step.
    finite: Array
    precision: float  # The relative error of a solve.
    exact: bool  # Whether solves are cheap and exact enough to free one inequality at a time.

    def rows(self, residuals: Vector) -> Vector:
        """Residuals in the layout of the rows."""

    def split(self, rows: Vector) -> Vector:
        """Rows in the layout of the residuals."""

    def coordinates(self, step: Vector) -> Vector: ...

    def step(self, coordinates: Vector) -> Vector: ...

    def apply(self, coordinates: Vector) -> Vector: ...

    def transpose(self, rows: Vector) -> Vector: ...

    def bound(self, seminorm: Callable[[Vector], Array], coordinates: Vector) -> Array:
        """At least the seminorm of the step with these coordinates, and not much more."""

    def solve(
        self,
        working: Vector | None,
        target: Vector | None,
        offset: Vector,
        damping: Array | float,
        guess: Vector | None = None,
    ) -> Solution:
        """None means all rows for `working`, and zero for `target`. `guess` is at the multipliers."""
