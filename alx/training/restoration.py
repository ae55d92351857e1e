"""Feasibility restoration, followed by a feasible-path quasi-Newton descent that wins back the loss that it cost.

Every step solves one small quadratic program: minimise g·d + ½ dᵀBd subject to the linearised bounds. B starts as a
diagonal estimate of the loss's curvature and gets L-BFGS updates. Restoration takes g = 0. Smooth stand-ins give the
direction, and the hard values give the distance to the bounds and the length of the step.

References:
    Nocedal and Wright, Numerical Optimization, 2006: chapter 7 for L-BFGS, and chapter 18 for SQP.
    Dauphin, de Vries and Bengio, Equilibrated adaptive learning rates for non-convex optimization, 2015.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy import optimize

from alx.training.evaluation import Point, Problem

MAX_STEPS = 100
PATIENCE = 5  # Steps without progress, after which a search stops.
TRIALS = 12  # Lengths tried for one step: enough for a surrogate that is a thousand times too steep or too flat.
AIM = 0.1  # How far inside a step aims, as a share of the excess.
ENOUGH = 0.75  # A step that leaves more than this share of the shortfall did too little.
SETTLED = 0.003  # A length or a cost is final once it changes by less than this share.


def capacity(x: np.ndarray) -> int:
    """How many gradients a step may hold on the host, and how many vectors the L-BFGS history may."""
    return int(np.clip(2**23 // max(x.size, 1), 8, 128))


@dataclass
class Metric:
    """An L-BFGS estimate of the inverse Hessian, which starts from scale·diagonal."""

    diagonal: Any = 1.0
    scale: float = 1.0
    pairs: list[tuple[np.ndarray, np.ndarray, float]] = field(default_factory=list)

    def solve(self, gradient: np.ndarray) -> np.ndarray:
        vector, shares = gradient.astype(float), []
        for step, change, curvature in reversed(self.pairs):
            shares.append(step @ vector / curvature)
            vector -= shares[-1] * change
        vector *= self.scale * self.diagonal
        for (step, change, curvature), share in zip(self.pairs, reversed(shares), strict=True):
            vector += (share - change @ vector / curvature) * step
        return vector

    def update(self, step: np.ndarray, change: np.ndarray) -> None:
        """Learn that `step` changed the gradient by `change`. Without positive curvature, take longer steps."""
        curvature = step.astype(float) @ change
        if not 0 < curvature < np.inf:
            self.scale *= 2
            return
        self.pairs = [*self.pairs, (step, change, curvature)][-capacity(step) // 2 :]
        self.scale = curvature / (change @ (self.diagonal * change.astype(float)))


def equilibrate(problem: Problem, origin: Point) -> np.ndarray:
    """A squared step size for each parameter, such that all of them bend the loss about equally.

    Each round takes random steps of the present sizes, and sees how much they change the gradient. It then removes
    half of the imbalance, in the logarithm. This is what makes the result independent of the units of the features.
    """
    random, x, none = np.random.default_rng(0), origin.x, np.zeros(len(problem.floor))
    sizes, gradient = np.full(x.size, 0.03 * (np.sqrt(np.mean(x**2)) or 1)), problem.gradient(x, origin, 1, none)
    for probes in (2, 2, 2, 2, 4, 8):
        moved = (x + sizes * random.choice([-1, 1], x.size) for _ in range(probes))
        bend = np.sqrt(sum((sizes * (problem.gradient(y, origin, 1, none) - gradient)) ** 2 for y in moved))
        if not np.isfinite(bend).all():
            sizes /= 30
        elif bend.any():
            sizes *= np.sqrt(np.quantile(bend[bend > 0], 0.5, method="lower") / bend).clip(max=2)
    return sizes**2


@dataclass
class Search:
    """The search for a point within the bounds. Arrays have an entry for each element of each constraint."""

    problem: Problem
    metric: Metric
    unit: np.ndarray  # The size against which an excess is compared with those of other constraints.
    tolerance: np.ndarray
    show: Callable[[Point], Any]
    is_smooth: bool  # Whether no value is a count.
    relaxed: Any = 0.0  # How far each bound is moved outwards. ∞ drops it.
    formats: tuple[Any, ...] = ()  # The inequalities must also hold with the parameters rounded to these dtypes.

    @property
    def room(self) -> np.ndarray:
        return self.problem.ceiling - self.problem.floor

    def at(self, x: np.ndarray) -> Point:
        point = self.problem.at(x)
        excess = point.excess if point.loss is None or np.isfinite(point.loss) else np.full_like(point.excess, np.inf)
        for dtype in self.formats:
            rounded = self.problem.at(point.x.astype(dtype)).excess
            excess = np.where(self.room > 0, np.maximum(excess, rounded), excess)
        return point._replace(excess=np.where(np.isinf(self.relaxed), -np.inf, excess - self.relaxed))

    def worst(self, point: Point, among: Any = True) -> float:
        """At most 0 if the point is inside."""
        return float(((point.excess - self.tolerance) / self.unit).max(where=among, initial=-np.inf))

    def restore(self, point: Point, steps: int = MAX_STEPS) -> Point:
        """A point inside, or else the one that came nearest. A step that does too little makes the next aim deeper."""
        best, seen, depth, waited = point, point.excess.max(0).clip(0), AIM, 0
        for _ in range(steps):
            if not 0 < self.worst(best) < np.inf or waited >= PATIENCE:
                break
            seen = np.maximum(seen, point.excess.max(0))
            # Any step shakes all the counts of a constraint, so they all aim as deep as the worst of them.
            scale = seen if self.is_smooth else greatest_in_constraint(self.problem, seen)
            aim = np.minimum(depth * np.maximum(scale, 1e-6 * self.unit), self.room / 4)
            step, _ = self._step(point, point.excess + aim, seen > 0)
            before, point = point, self._line_search(point, step, aim)
            if point is before:
                break
            depth *= 2 if self._shortfall(point, aim) > ENOUGH * self._shortfall(before, aim) else 1
            waited = 0 if self.worst(point) < (1 - SETTLED) * self.worst(best) else waited + 1
            best = min(best, point, key=self.worst)
        return best

    def descend(self, origin: Point, point: Point) -> Point:
        """Slide along the bounds while that lowers the cost: the rise in the loss, or else the length of the move.

        It stops once the loss is back where it began, since anything more would be training.
        """
        problem, metric, sees_loss = self.problem, self.metric, origin.loss is not None

        def cost(p: Point) -> float:
            return np.sum((p.x - origin.x) ** 2, dtype=float) / 2 if p.loss is None else p.loss - (origin.loss or 0)

        def gradient(p: Point, multipliers: np.ndarray) -> np.ndarray:
            if sees_loss:
                return problem.gradient(p.x, p, 1, multipliers)
            return p.x - origin.x + problem.gradient(p.x, p, 0, multipliers)

        resolution = abs(origin.loss or 0) * (1e-6 if self.is_smooth else 1e-3)
        costs, held = [cost(point)], origin.excess.max(0) > 0
        for _ in range(MAX_STEPS):
            gain = costs[-1 - PATIENCE] - costs[-1] if len(costs) > PATIENCE else np.inf
            if min(costs[-1], gain) <= resolution or gain <= SETTLED * costs[-1]:
                break
            slope = gradient(point, np.zeros_like(self.unit))
            if len(costs) == 1:  # The first step is about as long as the move that restored the bounds.
                metric.scale = np.sqrt(
                    np.sum((point.x - origin.x) ** 2 / metric.diagonal) / (slope @ metric.solve(slope))
                )
            step, multipliers = self._step(point, point.excess.clip(max=0), held, slope)
            held |= multipliers != 0
            for length in 4.0 ** -np.arange(PATIENCE):
                trial = self.at(point.x + length * step)
                trial = self.restore(trial, PATIENCE) if cost(trial) < costs[-1] else trial
                if self.worst(trial) <= 0 and cost(trial) < costs[-1]:
                    break
            else:
                break
            curved = multipliers * self.is_smooth  # The curvature of a count's stand-in is mostly noise.
            metric.update(
                trial.x - point.x, gradient(trial, curved) - (gradient(point, curved) if curved.any() else slope)
            )
            point, costs = trial, [*costs, cost(trial)]
            self.show(point)
        return point

    def _step(self, point: Point, excess: np.ndarray, held: np.ndarray, slope: Any = 0.0) -> tuple[Any, np.ndarray]:
        """The solution of the quadratic program, and its multipliers, from the dual by non-negative least squares.

        It takes in the elements that are `held`, and the nearest others up to four. If they are too many, the least
        broken of them are replaced by one weighted sum.
        """
        distance, limit = excess.max(0) / self.unit, capacity(point.x)
        order = np.lexsort((-distance, ~(held | (self.room == 0))))[: max(4, np.sum(held | (self.room == 0)))]
        order = order[np.isfinite(distance[order])]
        weights = [np.eye(1, len(distance), i)[0] for i in order[:limit]]
        limits = excess[:, order[:limit]]
        if len(rest := order[limit:][distance[order[limit:]] > 0]):
            shares = np.zeros_like(distance)
            shares[rest] = distance[rest] / self.unit[rest]
            weights.append(shares * (2 * excess.argmax(0) - 1))
            limits = np.column_stack([limits, [-np.inf, np.sum(distance[rest] ** 2)]])
        rows = [self.problem.gradient(point.x, point, 0, w) for w in weights]
        unconstrained = -self.metric.solve(slope + np.zeros_like(point.x))
        gram = np.array([[row @ column for row in rows] for column in map(self.metric.solve, rows)]).reshape(
            len(rows), -1
        )
        side, index = np.nonzero(np.isfinite(limits) & (np.diag(gram) > 0))
        if not len(index) or not np.isfinite(gram).all():
            return unconstrained, np.zeros_like(distance)
        factor = (2 * side - 1) / np.sqrt(np.diag(gram)[index])
        missing = abs(factor) * limits[side, index] + factor * np.array([row @ unconstrained for row in rows])[index]
        # The small ridge turns contradictory rows into their least-squares compromise.
        root = np.linalg.cholesky(np.outer(factor, factor) * gram[np.ix_(index, index)] + 1e-8 * np.eye(len(index))).T
        solution = optimize.nnls(root, np.linalg.solve(root.T, missing), maxiter=100 * len(index))[0]
        multipliers = np.bincount(index, factor * solution, len(rows))
        push = sum(multiplier * row for multiplier, row in zip(multipliers, rows, strict=True))
        return unconstrained - self.metric.solve(push), multipliers @ np.array(weights)

    def _shortfall(self, point: Point, aim: np.ndarray) -> float:
        return 0.0 if self.worst(point) <= 0 else float(np.linalg.norm((point.excess + aim).clip(0) / self.unit))

    def _line_search(self, point: Point, step: np.ndarray, aim: np.ndarray) -> Point:
        """Halve the step while it goes too far, or double it while it does too little. Then cut it back to the edge."""
        if not 0 < abs(step).max(initial=0) < np.inf:
            return point
        before, broken = self._shortfall(point, aim), point.excess > self.tolerance
        harm = 1 if self.is_smooth and not self.formats else 2  # Counts are rugged, so a small rise is no sign.

        def left(found: Point) -> float:
            """The share of the shortfall that is left; ∞ past an opposite bound, or where a value is lost."""
            lost = np.any(np.isfinite(point.excess) & ~np.isfinite(found.excess))
            return np.inf if lost or self.worst(found, broken[::-1]) > 0 else self._shortfall(found, aim) / before

        length = tried = 1.0 if self.is_smooth else 0.5
        found = last = self.at(point.x + length * step)
        for _ in range(TRIALS):
            if left(found) > harm:
                length /= 2
                found = self.at(point.x + length * step)
            elif ENOUGH < left(last) <= min(harm, 1 / ENOUGH):
                tried, last = 2 * tried, self.at(point.x + 2 * tried * step)
                length, found = (tried, last) if left(last) <= left(found) else (length, found)
            else:
                break
        if left(found) > harm:
            return point
        return found if self.worst(found) > 0 else self._edge(point, found)

    def _edge(self, outside: Point, inside: Point) -> Point:
        """The point between the two that is only just inside, by false position."""
        close, width = 10 * SETTLED * self.worst(outside), 1.0
        while width > 10 * SETTLED:
            broken = outside.excess > self.tolerance
            above, below = self.worst(outside, broken), self.worst(inside, broken)
            if -below <= close or np.any(broken & (self.room == 0)):
                break
            share = np.clip(np.nan_to_num(above / (above - below)) + SETTLED, 0.2, 0.95)
            trial = self.at(outside.x + share * (inside.x - outside.x))
            if self.worst(trial) <= 0:
                inside, width = trial, width * share
            else:
                outside, width = trial, width * (1 - share)
        return inside


def greatest_in_constraint(problem: Problem, array: np.ndarray) -> np.ndarray:
    """For each element, the greatest finite entry among those of its constraint, or 0."""
    greatest = np.zeros(len(problem.entries))
    np.maximum.at(greatest, problem.constraint, np.where(np.isfinite(array), array, 0))
    return greatest[problem.constraint]
