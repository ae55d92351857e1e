"""Feasibility restoration: Gauss-Newton steps that end inside the bounds, and a search for the cheapest way there.

Smooth stand-ins give every direction. The hard values give the distance to the bounds, and decide what is inside.

References:
    Nocedal and Wright, Numerical Optimization, 2006: chapter 17 for the augmented Lagrangian.
    Dauphin, de Vries and Bengio, Equilibrated adaptive learning rates for non-convex optimization, 2015.
"""

from dataclasses import dataclass

import numpy as np
from scipy import optimize

from alx.training.evaluation import Point, Problem

PATIENCE = 5  # Steps without progress, after which a search stops.
TRIALS = 12  # Lengths tried for one step: enough for a surrogate that is a thousand times too steep or too flat.
AIM = 0.1  # How far inside a step aims, as a share of the excess.
ENOUGH = 0.75  # A step that leaves more than this share of the shortfall did too little.
SETTLED = 0.01  # A length or a cost is final once it changes by less than this share.
SIGNS = np.array([[-1], [1]])  # How the excess below the floor, and that above the ceiling, change with the value.


def equilibrate(problem: Problem, origin: Point, sizes: np.ndarray) -> np.ndarray:
    """A step size for each parameter, such that all of them bend the loss about equally, whatever their units.

    Each round takes random steps of the present sizes, sees how much they change the gradient, and removes half of
    the imbalance, in the logarithm.
    """
    random, slope = np.random.default_rng(0), problem.gradient(origin.x, origin, 1, 0)
    for probes in (2, 2, 2, 2, 4, 8):
        moved = (origin.x + sizes * random.choice([-1, 1], sizes.size) for _ in range(probes))
        bend = sizes * np.sqrt(sum((problem.gradient(x, origin, 1, 0) - slope) ** 2 for x in moved))
        if not np.isfinite(bend).all():
            sizes = sizes / 30
        elif bend.any():
            sizes = sizes * np.sqrt(np.quantile(bend[bend > 0], 0.5, method="lower") / bend).clip(max=2)
    return sizes


@dataclass(frozen=True)
class Search:
    """The search for a point within the bounds."""

    problem: Problem
    sizes: np.ndarray  # For each parameter, the unit in which its move is measured.
    unit: np.ndarray  # For each element, the size by which its excess is compared with others.
    tolerance: np.ndarray
    is_smooth: bool  # Whether no value is a count.
    relaxed: np.ndarray | float = 0.0  # How far each bound is moved outwards. ∞ drops it.
    formats: tuple[str, ...] = ()  # The inequalities must also hold with the parameters rounded to these dtypes.

    def at(self, x: np.ndarray) -> Point:
        point = self.problem.at(x)
        excess = point.excess if np.isfinite(point.loss or 0) else np.full_like(point.excess, np.inf)
        for dtype in self.formats:
            rounded = self.problem.at(point.x.astype(dtype)).excess
            excess = np.where(self.problem.room > 0, np.maximum(excess, rounded), excess)
        return point._replace(excess=np.where(np.isinf(self.relaxed), -np.inf, excess - self.relaxed))

    def worst(self, point: Point, among: np.ndarray | bool = True) -> float:
        """At most 0 if the point is inside."""
        return float(((point.excess - self.tolerance) / self.unit).max(where=among, initial=-np.inf))

    def cost(self, origin: Point, point: Point) -> float:
        """The rise in the loss, or without a loss, half the squared length of the move."""
        if point.loss is None or origin.loss is None:
            return float(np.sum(((point.x - origin.x) / self.sizes) ** 2) / 2)
        return point.loss - origin.loss

    def best(self, origin: Point, *points: Point) -> Point:
        """The cheapest of the points that are inside, or else the nearest."""
        return min(points, key=lambda point: (max(self.worst(point), 0), self.cost(origin, point)))

    def restore(self, point: Point, steps: int = 100) -> Point:
        """A point inside, or else the one that came nearest. A step that does too little makes the next aim deeper."""
        best, seen, depth, waited = point, point.excess.max(0).clip(0), AIM, 0
        for _ in range(steps):
            if not 0 < self.worst(best) < np.inf or waited >= PATIENCE:
                break
            seen = np.maximum(seen, point.excess.max(0))
            aim = self._aim(seen, depth)
            before, point = point, self._line_search(point, self._step(point, point.excess + aim, seen > 0), aim)
            if point is before:
                break
            depth *= 2 if self._shortfall(point, aim) > ENOUGH * self._shortfall(before, aim) else 1
            waited = 0 if self.worst(point) < (1 - SETTLED) * self.worst(best) else waited + 1
            best = min(best, point, key=self.worst)
        return best

    def minimize(self, origin: Point, guess: float) -> Point:
        """A point near the cheapest one inside, by the augmented Lagrangian method, given a `guess` at its cost.

        The objective is max(cost, 0)², so that nothing is gained by taking the loss below where it began. A count's
        stand-in is reliable only nearby: it gets a softer penalty, fewer iterations, and an aim but no multiplier.
        """
        shift = np.zeros_like(origin.excess) if self.is_smooth else self._aim(origin.excess.max(0), AIM)
        point, size = (
            origin,
            np.linalg.norm(origin.excess.clip(0) / self.unit) * self.unit / (4 if self.is_smooth else 1),
        )
        for _ in range(10 if self.is_smooth else 4):
            before, point = point, self._subproblem(origin, point, shift, guess, size)
            if self.is_smooth:  # Update the multipliers, and stiffen the penalty unless the excess fell to a quarter.
                growth = 1 if self.worst(point) < self.worst(before) / 4 else 3
                shift, size = (shift + point.excess).clip(0) / growth**2, size / growth
            change = abs(self.cost(origin, point) - self.cost(origin, before))
            if change <= SETTLED * abs(self.cost(origin, point)) or (self.worst(point) <= 0 and not self.is_smooth):
                break
        return point

    def _subproblem(self, origin: Point, start: Point, shift: np.ndarray, guess: float, size: np.ndarray) -> Point:
        """Minimise the squares of the cost and of the shifted excess, whose change the smooth stand-ins give."""

        def objective(move: np.ndarray) -> tuple[float, np.ndarray]:
            point = self.at(start.x + self.sizes * move)
            excess = (start.excess + shift + SIGNS * (point.smooth - start.smooth)).clip(0) / size
            rise = max(self.cost(origin, point), 0) / guess
            slope = self.sizes * self.problem.gradient(point.x, point, rise / guess, (SIGNS * excess).sum(0) / size)
            slope += rise / guess * (point.x - origin.x) / self.sizes if origin.loss is None else 0
            value = (rise**2 + np.sum(excess**2)) / 2
            return (value, slope) if np.isfinite(value + slope.sum()) else (1e6, np.zeros_like(move))

        method = "L-BFGS-B" if start.x.size < 1e6 else "CG"  # L-BFGS-B holds 25 more vectors in float64.
        options = {"maxiter": 40 if self.is_smooth else 15}
        found = optimize.minimize(objective, np.zeros(start.x.size), jac=True, method=method, tol=1e-9, options=options)
        return self.at(start.x + self.sizes * found.x)

    def sample(self, origin: Point, point: Point) -> Point:
        """The best of many random points. A block of tied rows can make a count jump right over its allowed range."""
        random = np.random.default_rng(0)
        for size in 100 ** random.random(300):
            centre = origin.x + random.random() ** 0.25 * (point.x - origin.x)
            point = self.best(origin, point, self.at(centre + size * self.sizes * random.normal(size=centre.size)))
        return point

    def _aim(self, excess: np.ndarray, depth: float) -> np.ndarray:
        """Any step shakes all the counts of a constraint, so they all aim as far inside as the worst of them."""
        scale = excess if self.is_smooth else self.problem.greatest_in_constraint(excess)
        return np.minimum(depth * np.maximum(scale, 1e-6 * self.unit), self.problem.room / 4)

    def _step(self, point: Point, excess: np.ndarray, held: np.ndarray) -> np.ndarray:
        """The shortest step that removes the linearised `excess`, by non-negative least squares on the dual.

        It takes in the elements that are `held`, the worst first and as many as memory allows, and at least four.
        """
        held, capacity = held | (self.problem.room == 0), np.clip(2**23 // point.x.size, 8, 128)
        chosen = np.lexsort((-excess.max(0) / self.unit, ~held))[: np.clip(held.sum(), 4, capacity)]
        rows = np.array([self.problem.gradient(point.x, point, 0, np.arange(len(held)) == i) for i in chosen])
        gram = np.einsum("ik,k,jk->ij", rows, self.sizes**2, rows)
        side, index = np.nonzero(np.isfinite(excess[:, chosen]) & (np.diag(gram) > 0))
        if not len(index) or not np.isfinite(gram).all():
            return np.zeros_like(point.x)
        factor = SIGNS[side, 0] / np.sqrt(np.diag(gram)[index])
        # The small ridge turns contradictory rows into their least-squares compromise.
        root = np.linalg.cholesky(np.outer(factor, factor) * gram[np.ix_(index, index)] + 1e-8 * np.eye(len(index)))
        target = np.linalg.solve(root, abs(factor) * excess[side, chosen[index]])
        multipliers = np.bincount(index, factor * optimize.nnls(root.T, target, maxiter=10_000)[0], len(rows))
        return -(self.sizes**2) * np.einsum("i,ik->k", multipliers, rows)

    def _shortfall(self, point: Point, aim: np.ndarray) -> float:
        return 0.0 if self.worst(point) <= 0 else float(np.linalg.norm((point.excess + aim).clip(0) / self.unit))

    def _line_search(self, point: Point, step: np.ndarray, aim: np.ndarray) -> Point:
        """Halve the step while it goes too far, or double it while it does too little. Then cut it back to the edge."""
        before, broken = self._shortfall(point, aim), point.excess > self.tolerance
        harm = 1 if self.is_smooth and not self.formats else 2  # Counts are rugged, so a small rise means little.

        def left(found: Point) -> float:
            """The share of the shortfall that is left; ∞ past an opposite bound, or where a value is lost."""
            lost = np.any(np.isfinite(point.excess) & ~np.isfinite(found.excess))
            return np.inf if lost or self.worst(found, broken[::-1]) > 0 else self._shortfall(found, aim) / before

        length = tried = 1.0 if self.is_smooth else 0.5
        found = last = self.at(point.x + length * step) if step.any() else point
        for _ in range(TRIALS if step.any() else 0):
            if left(found) > harm:
                length, found = length / 2, self.at(point.x + length / 2 * step)
            elif ENOUGH < left(last) <= min(harm, 1 / ENOUGH):
                tried, last = 2 * tried, self.at(point.x + 2 * tried * step)
                length, found = (tried, last) if left(last) <= left(found) else (length, found)
            else:
                break
        return point if left(found) > harm else found if self.worst(found) > 0 else self._edge(point, found)

    def _edge(self, outside: Point, inside: Point) -> Point:
        """The point between the two that is only just inside, by bisection. An equality has no inside to cut back."""
        for _ in range(0 if np.any((outside.excess > self.tolerance) & (self.problem.room == 0)) else 5):
            middle = self.at((outside.x + inside.x) / 2)
            outside, inside = (middle, inside) if self.worst(middle) > 0 else (outside, middle)
        return inside
