"""The way inside: Gauss-Newton steps, whose length the hard values decide."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

from alx._trees import PyTree
from alx.training.landscape import Landscape, Point

MAX_STEPS = 100
PATIENCE = 10  # Steps with no new best point.
TRIALS = 12  # Lengths tried for one step: enough for a surrogate that is a thousand times too steep or too flat.
FEWEST_SIDES = 4  # That a step looks at. Each takes a backward pass, and each new count a compilation.
ENOUGH = 0.75  # A step that leaves more than this share of the shortfall did too little.
HARM = 2.0  # One that multiplies it by more went too far. Counts are rugged, so a smaller rise is no reason to stop.
SETTLED = 0.01  # A move is the least once it would change by less than this share.

# The first length of a step, and how far inside it aims, as a share of the worst excess.
SMOOTH_LENGTH, SMOOTH_AIM = 1.0, 1e-3
HARD_LENGTH, HARD_AIM = 0.5, 0.1  # A surrogate's slope is only roughly that of a count.

_added = jax.jit(optax.tree.add_scale)
_norm = jax.jit(optax.tree.norm)


class Search:
    def __init__(self, landscape: Landscape, log: Callable[[str], Any]) -> None:
        self.landscape, self.log, self.sides = landscape, log, landscape.sides
        self.best = origin = landscape.origin()
        self.seen = origin.excess  # The worst of each side so far.
        self.is_smooth = np.array([m.surrogate is None for m in origin.values])
        # Constraints are compared in shares of their bounds, or of how far they start from them.
        size = self._by_constraint(np.minimum(abs(self.sides.bound), self.sides.room))
        self.unit = np.maximum(size, self._by_constraint(abs(origin.excess)))
        self.unit[self.unit == 0] = 1

    def run(self) -> Point:
        """A point inside, or else the one that came nearest."""
        self._show(self.best)
        if not 0 < self.worst(self.best) < np.inf:
            return self.best
        point = self._restored(self.best)
        return self.best if point is None else self._shortened(point) if self.is_smooth.all() else point

    def worst(self, point: Point, among: Any = True) -> float:
        """At most 0 if the point is inside."""
        return float(((point.excess - self.sides.tolerance) / self.unit).max(where=among, initial=-np.inf))

    def _restored(self, point: Point) -> Point | None:
        """Steps from `point` until it is inside, or None. Each that does too little makes the next aim deeper."""
        least, waited, depth = self.worst(point), 0, 1.0
        for _ in range(MAX_STEPS):
            if not 0 < least < np.inf or waited >= PATIENCE:
                break
            self.seen = np.maximum(self.seen, point.excess)
            aim = self._aim(depth)
            step = self.landscape.step(point, self._chosen(), aim)
            if not _norm(step) > 0:
                break
            before, point = self._shortfall(point, aim), self._along(point, step, aim)
            depth *= 2 if self._shortfall(point, aim) > ENOUGH * before else 1
            self._show(point)
            self.best = min(self.best, point, key=self.worst)
            least, waited = min(least, self.worst(point)), 0 if self.worst(point) < least else waited + 1
        return point if least <= 0 else None

    def _shortfall(self, point: Point, aim: Any) -> float:
        return 0.0 if self.worst(point) <= 0 else float(np.linalg.norm((point.excess + aim).clip(0) / self.unit))

    def _along(self, point: Point, step: PyTree, aim: Any) -> Point:
        """Halve the step while it goes too far, or double it while it does too little."""
        before, broken = self._shortfall(point, aim), point.excess > self.sides.tolerance
        opposite = np.isin(self.sides.element, self.sides.element[broken]) & ~broken

        def at(length: float) -> Point:
            return self.landscape.at(_added(point.move, length, step))

        def left(found: Point) -> float:
            """The share of the shortfall that is left; ∞ past an opposite side, or where a value is lost."""
            lost = np.any(np.isfinite(point.excess) & ~np.isfinite(found.excess))
            return np.inf if lost or self.worst(found, opposite) > 0 else self._shortfall(found, aim) / before

        length = tried = SMOOTH_LENGTH if self.is_smooth.all() else HARD_LENGTH
        found = last = at(length)
        for _ in range(TRIALS):
            if left(found) > HARM:
                length, found = length / 2, at(length / 2)
            elif ENOUGH < left(last) < 1 / ENOUGH:
                tried, last = 2 * tried, at(2 * tried)
                length, found = (tried, last) if left(last) <= left(found) else (length, found)
            else:
                break
        if left(found) > HARM:
            return point
        return self._at_edge(at, point, length, found) if self.worst(found) <= 0 else found

    def _at_edge(self, at: Callable[[float], Point], outside: Point, length: float, inside: Point) -> Point:
        """Back along a step that ended inside, by false position, until it is only just so."""
        near, far, close = 0.0, length, 2 * SMOOTH_AIM * (self.seen / self.unit).max()
        for _ in range(TRIALS):
            broken = outside.excess > self.sides.tolerance
            above, below = self.worst(outside, broken), self.worst(inside, broken)
            if -below <= close or far - near <= SETTLED * far or (self.sides.room[broken] == 0).any():
                break
            middle = near + (far - near) * np.clip(np.nan_to_num(1 / (1 - below / above)), 0.1, 0.9)
            trial = at(float(middle))
            if self.worst(trial) <= 0:
                far, inside = middle, trial
            else:
                near, outside = middle, trial
        return inside

    def _shortened(self, point: Point) -> Point:
        """Where the bounds curve, the first point inside is not the nearest. Slide along them towards the start."""
        share = 1.0
        for _ in range(2 * PATIENCE):
            step, distance = self.landscape.step(point, self._chosen(), self._aim(), 1.0), _norm(point.move)
            if share * _norm(step) <= SETTLED * distance:
                break
            trial = self._restored(self.landscape.at(_added(point.move, share, step)))
            if trial is not None and _norm(trial.move) < distance:
                point = trial
            else:
                share /= 2
        return point

    def _chosen(self) -> Any:
        """The sides that have been broken, and the next nearest up to a power of two."""
        needed = (self.seen > 0) | (self.sides.room == 0)
        count = max(FEWEST_SIDES, 1 << int(needed.sum() - 1).bit_length())
        return np.sort(np.lexsort((-self.seen / self.unit, ~needed))[:count])

    def _aim(self, depth: float = 1.0) -> Any:
        """Never more than halfway to the middle of the allowed range."""
        share = np.where(self.is_smooth, SMOOTH_AIM, HARD_AIM)[self.sides.constraint]
        return np.minimum(depth * share * self._by_constraint(self.seen), self.sides.room / 4)

    def _by_constraint(self, array: Any) -> Any:
        """For each side, the greatest finite entry among those of its constraint, or 0."""
        greatest = np.zeros(len(self.is_smooth))
        np.maximum.at(greatest, self.sides.constraint, np.where(np.isfinite(array), array, 0))
        return greatest[self.sides.constraint]

    def _show(self, point: Point) -> None:
        worst, outside = np.argmax(point.excess / self.unit), np.sum(point.excess > self.sides.tolerance)
        standing = f"{outside:,} outside, the worst by {point.excess[worst]:.3g}" if outside else "none outside"
        self.log(f"finish: pass {self.landscape.passes}, moved {_norm(point.move):.3g}, {standing}")
