"""`finish`: feasibility restoration, from a model near its bounds to one inside them, or to the reason why not.

The search scales the parameters (`_equilibrated`) and gets inside (`restore`). If that was costly, it finds a cheaper
point (`_minimize`). Then it leaves a margin for rounding. Each of its moves minimises a penalty on the surrogates,
shifted to agree with the hard values at the start. The hard values set the move's length, and decide what is inside.

References:
    Nocedal and Wright, Numerical Optimization, 2006: chapter 7 for L-BFGS, and 17 for the augmented Lagrangian.
    Dauphin, de Vries and Bengio, Equilibrated adaptive learning rates for non-convex optimization, 2015.
    Chinneck, Feasibility and Infeasibility in Optimization, 2008, for the deletion filter.
"""

import sys
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from scipy import optimize

from alx import _checks, _models
from alx._arrays import PyTree, T, nodes
from alx._wrappers import ConstrainedState
from alx.diagnostics.reporting import Report, Restoration, report
from alx.diagnostics.rule import tolerance_of
from alx.training.evaluation import Point, Problem
from alx.training.projections import projections_of

SIGNS = np.array([[-1], [1]])  # How the excess below the floor, and that above the ceiling, change with the value.
FIRST_SCALE = 0.03  # The size of the first probes, as a share of the parameters' root mean square.
PROBES = 2, 2, 2, 2, 4, 8  # Their number in each round of equilibration.
AIM = 0.1  # How far inside a move aims, as a share of all the excess that the element has shown.
LEAST_AIM = 1e-6  # As a share of the element's unit. It is just above float32's rounding.
GROWTH = 3  # The factor by which the cost's weight falls at each iteration, and by which a bad step is shortened.
PROGRESS, PATIENCE = 0.01, 5  # A search stops when it has not gained this share in so many iterations.
ITERATIONS = 40  # The limit for each search.
TRIALS = 16  # The limit for a line search: enough for a surrogate that is a thousand times too steep or too flat.
PRECISION = 1 / 32  # The relative precision of a move's length.
NEGLIGIBLE, AFFORDABLE = 0.001, 0.01  # Shares of a loss: one not worth more iterations, and one that a margin may cost.
RANDOM_POINTS, RANDOM_RANGE = 300, 100  # The random search's points, and its longest step in units of the scales.
HISTORY = 2**22  # L-BFGS keeps as many steps as have this many entries, and at least two.
MILP = {"mip_rel_gap": 0.2, "time_limit": 10}  # A plan may change a fifth more rows than the best one.
GENTLE = 30  # A conflicting constraint counts this many times less than the others, to find what it can reach.
SEPARATE = 8  # The elements of a smooth constraint are told apart in a conflict, if there are no more than this.


def finish(
    params: T,
    terms: Callable[..., PyTree] | None = None,
    duals: PyTree = None,
    confidence: float | None = None,
    *,
    batches: Iterable[PyTree] | None = None,
    search_batches: int | None = None,
    mask: Any = None,
    tolerance: Any = None,
    progress: bool | Callable[[str], Any] = True,
    values_fn: Callable[..., PyTree] | None = None,
) -> tuple[T, Report]:
    """Move a trained model inside its bounds on all the data, raising the loss as little as it can. Not under jit.

    This is feasibility restoration. It does not go on training: a model that is inside already is not moved, and the
    search ends once the loss is no higher than it began. It leaves a margin for rounding the weights to 16 bits,
    unless they are float64. If the bounds cannot be reached, the model is returned as given, and the report says why.

    Args:
        params: A pytree of arrays, or a Flax NNX or Equinox model, which is measured in its inference mode.
        terms: `terms(params)` returns `(loss, values)` on all the data, as for `value_and_grad`. It is compiled. If it
            returns the values alone, the move is the shortest one, whatever that does to the loss.
        duals: The constraints, or the state of `constrained`. They are not changed. If that state holds one of
            `projected`, its constraints are kept too, and no margin is left, since rounding would break them.
        confidence: Move until the bounds hold on new data with this confidence. The data must be a sample that the
            model was not trained on, and the values must come from `alx.rates` or `alx.mean`. A third of the rows
            then give the direction, only the others are judged, and the loss decides only how far each
            parameter may move.
        batches: The data, in pieces. `terms(params, batch)` is then called on each, and the results are pooled: the
            loss and any plain value as means over rows. One batch at a time goes to the device.
        search_batches: Search on only this many of the batches, and use a few passes over all of them to correct
            and judge the result. It is much faster if there are many, and leaves no margin for rounding.
        mask: Which leaves may move, as in `optax.masked`.
        tolerance: As in `report`. By default an inequality is brought strictly inside.
        progress: Whether to write a line to stderr at each stage, or a function to give the line to.
        values_fn: Another name for `terms`.

    Returns:
        The parameters, and the `Report` on them. Its `restoration` says what the move cost.

    Example:
        >>> def terms(w):
        ...     return (w[0] - 2) ** 2 + (1000 * w[1] - 1) ** 2, w.sum()
        >>> w, report = alx.finish(jnp.array([1.01, 0.001]), terms, alx.at_most(1.0), progress=False)
        >>> print(f"{w[0]:.2f} {w[1]:.3f} {report.restoration.loss_after:.2f} {report.feasible}")
        1.00 0.001 1.00 True
    """
    terms, duals = values_fn or terms, _models.unwrapped(duals)
    if _checks.is_traced((params, duals)):
        raise TypeError("finish was given traced values. Call it outside jit; inside, use alx.project.")
    if not callable(terms):
        raise TypeError(f"terms must be a function of params, but got a {type(terms).__name__}.")
    _checks.positive_integers(search_batches=1 if search_batches is None else search_batches)
    kept, mask = projections_of(duals, terms, params, mask)
    is_on_projections, wrappers = kept.hold_at(params), nodes(duals, ConstrainedState)
    if not is_on_projections and not kept.hold_at(kept.nearest(params)):
        raise ValueError("The constraints of projected cannot be met near this model. Check that they are consistent.")
    duals = wrappers[0][1].duals if len(wrappers) == 1 else duals
    problem = Problem(params, kept if kept.movers else terms, duals, confidence, mask, batches)

    def show(point: Point) -> None:
        outside = np.sum(point.excess > 0)
        standing = f"{outside:,} outside, the worst by {point.excess.max():.3g}" if outside else "none outside"
        line = f"finish: pass {problem.passes}, {standing}" + ("" if point.loss is None else f", loss {point.loss:.6g}")
        if progress:
            progress(line) if callable(progress) else print(line, file=sys.stderr, flush=True)

    with np.errstate(all="ignore"):  # A trial step may overflow. The search rejects whatever is not finite.
        search = _search(problem, problem.at(problem.flat(problem.free)), tolerance)
        problem.check_means(origin := search.origin)
        show(origin)
        if search_batches is not None and search_batches < len(problem.batches):
            nearest, last = _solve_on_part(search, search_batches, show)
        else:
            nearest = _solve(last := _equilibrated(search), show)
        has_margin = last.problem is problem and not kept.definitions
        nearest, formats = _with_margin(last, nearest) if has_margin else (nearest, ())
        if (reached := search.violation(nearest) == 0) and nearest is not origin:
            problem.check_means(nearest)  # A maximum looks like a mean where all the rows are equal, as they may start.
        show(nearest)
        conflicts = [] if reached or confidence else _conflicts(last)
    point = nearest if reached else origin
    has_moved = reached and not (point is origin and is_on_projections)
    model = kept.nearest(problem.params(point.x)) if has_moved else params
    states = ConstrainedState(duals, jnp.array(0), kept.states(model)) if kept.definitions else duals
    result = report(states, problem.structure.unflatten(point.values), tolerance=tolerance, confidence=confidence)
    excess = {name: float((nearest.excess + search.tolerance)[:, own].max()) for name, own in problem.elements.items()}
    restoration = Restoration(origin.loss, point.loss, has_moved, formats, excess, conflicts, problem.passes)
    findings = result.findings if reached or result.feasible else (*result.findings, *_failure(restoration, confidence))
    return model, replace(result, findings=findings, restoration=restoration)


@dataclass(frozen=True)
class Search:
    """What counts as inside and as cheap, and the steps that lead there."""

    problem: Problem
    origin: Point
    scales: np.ndarray  # For each parameter, the unit in which its move is measured.
    unit: np.ndarray  # For each element, the size by which its excess is compared with others.
    tolerance: np.ndarray  # How far each bound is moved outwards, before a point's excess is taken. ∞ drops it.
    formats: tuple[str, ...] = ()  # The inequalities must also hold with the parameters rounded to these dtypes.

    def at(self, x: np.ndarray) -> Point:
        point = self.problem.at(x)
        rounded = [np.where(self.problem.room > 0, self.problem.at(x.astype(d)).excess, -np.inf) for d in self.formats]
        is_lost = np.isinf(point.excess) & np.isfinite(self.origin.excess)  # Such as the precision of no predictions.
        excess = np.where(is_lost, np.inf, np.max([point.excess, *rounded], 0))
        return point._replace(excess=np.where(np.isinf(self.tolerance), -np.inf, excess - self.tolerance))

    def violation(self, point: Point) -> float:
        """The length of the excess. It is 0 inside."""
        return float(np.linalg.norm(point.excess.clip(0) / self.unit))

    def cost(self, point: Point) -> float:
        """The rise in the loss, or without a loss, half the squared length of the move."""
        if point.loss is None or self.origin.loss is None:
            return float(np.sum(((point.x - self.origin.x) / self.scales) ** 2) / 2)
        return point.loss - self.origin.loss

    def best(self, *points: Point) -> Point:
        """The cheapest of the points that are inside, or else the nearest."""
        return min(points, key=lambda point: (self.violation(point), self.cost(point)))

    def restore(self, point: Point, weight: float = 0.0) -> Point:
        """A point inside, or else the one that came nearest.

        An element is aimed deeper for as long as it is outside: by at least half a row each time, since less may not
        change a count, and at most into the middle half of its range.
        """
        best, aim, waited = point, LEAST_AIM * self.unit, 0
        half_row = abs(point.factor * point.resolution).max(1) / 2
        for _ in range(ITERATIONS):
            if not 0 < self.violation(best) < np.inf or waited >= PATIENCE:
                break
            deeper = (point.excess > 0) * np.maximum(AIM * point.excess, half_row)
            aim, weight = np.minimum(aim + deeper, self.problem.room / 4 + self.tolerance / 2), weight / GROWTH
            point = self.line_search(point, self.move(point, aim, weight), aim)
            waited = 0 if self.violation(point) < (1 - PROGRESS) * self.violation(best) else waited + 1
            best = self.best(best, point)
        return best

    def move(self, start: Point, aim: np.ndarray, weight: float) -> Point:
        """Minimise the squares of weight·max(cost, 0), and of how far the surrogates are from being `aim` inside.

        So nothing is gained by taking the loss below where it began. A coarse rate is held to its planned change.
        """
        (is_coarse, planned), factor = self._plan(start), start.factor / self.unit[:, None]

        def objective(x: np.ndarray) -> tuple[float, Callable[[], np.ndarray]]:
            point = self.at(x)
            change = point.means - start.means
            shift = (factor * np.where(is_coarse, planned, change)).sum(1)
            residual = ((start.excess + aim) / self.unit + SIGNS * shift).clip(0)
            miss, rise = is_coarse * factor * (change - planned), weight * max(self.cost(point), 0)

            def gradient() -> np.ndarray:
                of_means = factor * np.where(is_coarse, miss, (SIGNS * residual).sum(0)[:, None])
                of_length = weight * rise * (x - self.origin.x) / self.scales**2 if point.loss is None else 0
                return self.problem.gradient(point, weight * rise, of_means) + of_length

            if self.violation(point) == np.inf or self.violation(point) == weight == 0:  # Unusable, or far enough.
                return self.violation(point), gradient
            return (rise**2 + np.sum(residual**2) + np.sum(miss**2)) / 2, gradient

        return self.at(_lbfgs(objective, start.x, self.scales**2))

    def _plan(self, point: Point) -> tuple[Any, Any]:
        """Which rates are coarse, and how much each should change.

        A rate over n rows moves in steps of 1/n, which may jump over all that a gap allows, so that the gap's other
        rate has to move instead. An integer program finds the fewest rows to change so that every bound is met.
        """
        is_coarse = abs(point.factor) * point.resolution > (self.problem.room / 2 + self.tolerance)[:, None]
        if not is_coarse.any() or self.problem.alpha is not None:
            return False, 0
        # Several gaps may hold one rate, which is known by its resolution and its mean. Other values are left out.
        kinds, rate = np.unique(point.resolution * (1j + point.means), return_inverse=True)
        is_whole, eye = np.bincount(rate.ravel(), is_coarse.ravel()) > 0, np.eye(len(kinds))
        effects = np.einsum("ik,ikj->ij", point.factor * point.resolution, eye[rate])
        below, above = np.where(point.resolution.any(1), point.excess, -np.inf)
        # The variables are each rate's change in rows, and then the sizes of those changes, whose sum is minimised.
        constraints = [(np.c_[effects, 0 * effects], below, -above), (np.block([[eye, eye], [-eye, eye]]), 0, np.inf)]
        costs, whole, limits = np.repeat([0, 1], len(eye)), np.r_[is_whole, 0 * is_whole], np.tile(1 / kinds.imag, 2)
        found = optimize.milp(costs, integrality=whole, bounds=(-limits, limits), constraints=constraints, options=MILP)
        return (False, 0) if found.x is None else (is_whole[rate], found.x[rate] * point.resolution)

    def line_search(self, start: Point, end: Point, aim: np.ndarray) -> Point:
        """Double and bisect the move until the hard values are within half of its aim, or are only just inside."""

        def residual(point: Point) -> np.ndarray:
            return (SIGNS * (point.excess + aim).clip(0)).sum(0) / self.unit

        first, best, point = residual(start), end, end
        short, length, long = 0.0, 1.0, np.inf
        for _ in range(TRIALS):
            left = residual(point) @ first / (first @ first)
            if self.violation(best) > 0 and abs(left) < 1 / 2:
                return point
            is_short = left > 0 and 0 < self.violation(point) < GROWTH * self.violation(start)
            short, long = (length, long) if is_short else (short, length)
            if short > (1 - PRECISION) * long:
                break
            length = min(2 * length, (short + long) / 2)
            point = self.at(start.x + length * (end.x - start.x))
            best = min(point, best, key=self.violation)
        return best


def _lbfgs(objective: Callable[[np.ndarray], tuple[float, Callable]], x: np.ndarray, metric: np.ndarray) -> np.ndarray:
    """Minimise a sum of squares. `objective` returns its value, and a function that computes its gradient.

    SciPy's L-BFGS would hold over 50 copies of a float32 model.
    """
    pairs: deque[tuple[np.ndarray, np.ndarray]] = deque(maxlen=max(HISTORY // x.size, 2))
    value, gradient = objective(x)
    slope, values = gradient(), [value]
    scale = 2 * value / (slope @ (metric * slope))  # This makes the first step exact for one linear residual.
    for _ in range(ITERATIONS if 0 < scale < np.inf else 0):
        step, shares = -slope, []
        for s, y in reversed(pairs):
            shares.append(s @ step / (s @ y))
            step -= shares[-1] * y
        step *= float(scale) * metric
        for s, y in pairs:
            step += (shares.pop() - y @ step / (s @ y)) * s
        for _ in range(TRIALS):
            value, gradient = objective(x + step)
            if value <= values[-1]:
                break
            step /= GROWTH
        x, values = x + step, [*values, value]
        has_stalled = len(values) > PATIENCE and not value < (1 - NEGLIGIBLE) * values[-1 - PATIENCE]
        if has_stalled or value >= values[-2] or value < PRECISION**2 * values[0]:
            break
        before, slope = slope, gradient()
        if step @ (change := slope - before) > 0:
            pairs.append((step, change))
            scale = step @ change / (change @ (metric * change))
    return x


def _search(problem: Problem, origin: Point, tolerance: Any) -> Search:
    unit, allowed = np.zeros((2, len(problem.room)))
    sizes = np.abs([*np.minimum(np.abs([problem.floor, problem.ceiling]), problem.room), *origin.excess])
    for name, own in problem.elements.items():
        given = tolerance.get(name) if isinstance(tolerance, dict) else tolerance
        allowed[own] = np.ravel(tolerance_of(problem.states[name], given))
        allowed[own & (problem.room > 0) & (given is None)] = 0  # Go strictly inside wherever there is an inside.
        unit[own] = sizes.max(initial=0, where=own & np.isfinite(sizes)) or 1  # Its bound, or its distance from it.
    resolution = origin.resolution.max(1)  # The move that changes a rate by a given amount grows as √rows.
    unit *= np.sqrt(np.where(resolution > 0, resolution / resolution.max(), 1))
    scales = np.full_like(origin.x, FIRST_SCALE * (np.sqrt(np.mean(origin.x**2)) or 1))
    return Search(problem, origin._replace(excess=origin.excess - allowed), scales, unit, allowed)


def _equilibrated(search: Search) -> Search:
    """With a scale for each parameter such that all of them bend the loss about equally, whatever their units.

    Each round takes random steps of the present scales, sees how much they change the gradient, and removes half of
    the imbalance, in the logarithm.
    """
    problem, origin, scales = search.problem, search.origin, search.scales
    if origin.loss is None or search.violation(origin) == 0:
        return search
    random, slope = np.random.default_rng(0), problem.gradient(origin, 1, 0)
    for probes in PROBES:
        moved = (origin.x + scales * random.choice(np.array([-1, 1], "i1"), scales.size) for _ in range(probes))
        bend = scales * np.sqrt(sum((problem.gradient(origin._replace(x=x), 1, 0) - slope) ** 2 for x in moved))
        if not np.isfinite(bend).all():
            scales = scales * FIRST_SCALE
        elif bend.any():
            scales = scales * np.sqrt(np.quantile(bend[bend > 0], 0.5, method="lower") / bend).clip(max=2)
    return replace(search, scales=scales)


def _solve(search: Search, show: Callable[[Point], None]) -> Point:
    """The cheapest point found inside, or else the nearest. Each stage runs only if those before it fall short."""
    origin, size = search.origin, abs(search.origin.loss or 0)
    is_too_wide = np.any(origin.excess.sum(0) > LEAST_AIM * search.unit)
    if is_too_wide or not 0 < search.violation(origin) < np.inf:  # An interval may be wider than the allowed range.
        return origin
    point, negligible = search.restore(origin), NEGLIGIBLE * size
    # With a confidence, lowering the loss or choosing among many points would fit the judged rows.
    if search.problem.alpha is not None or (search.violation(point) == 0 and search.cost(point) <= negligible):
        return point
    show(point)
    relaxed, weight = _minimize(search, max(search.cost(point), negligible) or 1, negligible)
    point = search.best(point, search.restore(relaxed, weight))
    is_poor = search.violation(point) > 0 or search.cost(point) > max(2 * search.cost(relaxed), AFFORDABLE * size)
    if is_poor and any(m.surrogate is not None for m in origin.values):
        # Random search. A block of tied rows can make a count jump over its allowed range, which no plan foresees.
        random = np.random.default_rng(0)
        for length in (RANDOM_RANGE ** random.random(RANDOM_POINTS)).tolist():
            noise = length * search.scales * random.standard_normal(origin.x.size, origin.x.dtype)
            point = search.best(point, search.at(origin.x + random.power(4) * (point.x - origin.x) + noise))
    return search.restore(point)


def _solve_on_part(search: Search, count: int, show: Callable[[Point], None]) -> tuple[Point, Search]:
    """`_solve` on the first `count` batches, again until all the batches are inside. Also the last of those searches.

    The part's excess is shifted to agree with that of the whole, so only its changes count, and not its sampling error.
    A move partly fits that part alone, so each search aims further inside by what the last one left.
    """
    point, local, aim = search.origin, search, np.zeros(())
    for _ in range(PATIENCE):
        if not 0 < search.violation(point) < np.inf:
            break
        part = search.problem.part(count, point.x, point.excess + search.tolerance + aim)
        start = part.at(point.x)
        if np.any((point.excess > 0) & np.isinf(start.excess)):  # The part lacks a row or a group that is outside.
            whole = _equilibrated(search)
            return _solve(whole, show), whole
        start = start._replace(excess=start.excess - search.tolerance)
        local = _equilibrated(replace(search, problem=part, origin=start))
        found = _solve(local, show)
        before, point = point, search.at(found.x)
        if search.violation(point) == 0:
            return search.line_search(before, point, np.zeros(())), local
        if local.violation(found) > 0:
            break
        aim = np.minimum(aim + point.excess.clip(0), search.problem.room / 4 + search.tolerance / 2)
    return point, local


def _minimize(search: Search, guess: float, negligible: float) -> tuple[Point, float]:
    """The augmented Lagrangian method, until the cost settles or the counts stop following. Also the last weight."""
    weight, aim = search.violation(search.origin) / guess, np.zeros(())
    point = search.move(search.origin, aim, weight)
    for _ in range(ITERATIONS):
        aim, weight = (aim + point.excess).clip(0) / GROWTH**2, weight / GROWTH  # The aim is a scaled multiplier.
        before, point = point, search.move(point, aim, weight)
        has_settled = search.cost(point) - search.cost(before) <= max(PROGRESS * search.cost(before), negligible)
        if has_settled or search.violation(point) > search.violation(before) / 2:
            break
    return point, weight


def _with_margin(search: Search, point: Point) -> tuple[Point, tuple[str, ...]]:
    """A point nearby that stays inside when it is rounded, and the formats for which it does.

    Parameters in float64 get no margin, since whoever uses that type wants the digits that it would cost.
    """
    if point is search.origin or search.violation(point) > 0 or point.x.dtype == np.float64:
        return point, ()
    affordable = AFFORDABLE * abs(point.loss or 0)
    budgets = {("float16", "bfloat16"): affordable / 2, ("float16",): max(affordable, search.cost(point))}
    for formats, budget in budgets.items():
        strict = replace(search, formats=formats)
        safe = strict.restore(strict.at(point.x))
        if strict.violation(safe) == 0 and (safe.loss or 0) - (point.loss or 0) <= budget:
            return search.at(safe.x), formats
    return point, ()


def _conflicts(search: Search) -> list[dict[str, float]]:
    """Each set of bounds that cannot be met together, with the value that each reaches while the others hold.

    A set is found by a deletion filter: drop every bound without which the rest still cannot be met.
    """
    problem, bounds = search.problem, dict[str, np.ndarray]()
    for (name, state), measured in zip(problem.states.items(), search.origin.values, strict=True):
        if 1 < (own := problem.elements[name]).sum() <= SEPARATE and measured.surrogate is None:
            labels = state.names or [", ".join(map(str, index)) for index in np.ndindex(state.shape)]
            bounds |= {f"{name}[{label}]": own & (own.cumsum() == k + 1) for k, label in enumerate(labels)}
        else:
            bounds[name] = own

    def only(names: list[str]) -> Search:
        return replace(search, tolerance=np.where(sum(bounds[name] for name in names), search.tolerance, np.inf))

    def attempt(names: list[str], start: Point = search.origin) -> Point | None:
        partial = only(names)
        point = partial.restore(partial.at(start.x))
        return search.at(point.x) if partial.violation(point) == 0 else None

    def reach(name: str, others: list[str], point: Point) -> float:
        """Pull towards the bound, gently beside the others, and then restore those."""
        own = bounds[name]
        gentle = replace(only([name, *others]), unit=np.where(own, GENTLE, 1) * search.unit)
        point = attempt(others, gentle.restore(gentle.at(point.x))) or point
        excess = np.where(own, point.excess + search.tolerance, -np.inf)
        side, i = np.unravel_index(excess.argmax(), excess.shape)
        return float(problem.ceiling[i] + excess[1, i] if side else problem.floor[i] - excess[0, i])

    conflicts, left = [], list(bounds)
    while len(left) > 1 and np.isfinite(search.violation(search.origin)) and attempt(left) is None:
        members = left
        for name in left:
            rest = [other for other in members if other != name]
            members = rest if attempt(rest) is None else members
        left, conflict = [name for name in left if name not in members], {}
        for name in members if len(members) > 1 else ():
            rest = [other for other in members if other != name]
            for others in (rest + left, rest):  # Those outside the set hold too, unless they are in another conflict.
                if (start := attempt(others)) is not None:
                    conflict[name] = reach(name, others, start)
                    break
        conflicts += [conflict] if conflict else []
    return conflicts


def _failure(restoration: Restoration, confidence: float | None) -> Iterable[str]:
    for conflict in restoration.conflicts:
        reaches = ", and ".join(f"{name} can reach {value:.4g}" for name, value in conflict.items())
        yield f"{' and '.join(conflict)} conflict. While the others hold, {reaches}. Loosen one of these bounds."
    outside = ", ".join(f"{name} by {excess:.3g}" for name, excess in restoration.excess.items() if excess > 0)
    advice = "It searches only nearby. Train for longer, or check that terms is finite and depends on what may move."
    if confidence is not None:
        advice = "Those are the ends of confidence intervals. The sample may have too few rows for these bounds."
    yield (
        "finish did not reach the bounds, and returned the model that it was given. "
        f"At the nearest point that it found, these were outside: {outside}. {advice}"
    )
