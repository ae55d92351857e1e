"""`finish`: from a model near its bounds to one inside them, or to the reason why there is none."""

import dataclasses
import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np

from alx import _checks, _models
from alx._trees import PyTree, nodes
from alx._wrappers import ConstrainedState
from alx.diagnostics.reporting import Report, Restoration, report
from alx.diagnostics.rule import named_states, tolerance_of
from alx.projection.transformations import ProjectionState
from alx.training.evaluation import Point, Problem
from alx.training.restoration import PATIENCE, Search, equilibrate

Params = TypeVar("Params")

HALVINGS = 10  # Of the range in which a conflicting constraint's best value lies.
SEPARATE = 8  # The elements of a smooth constraint are told apart in a conflict, if there are no more than this.


def finish(
    params: Params,
    terms: Callable[..., PyTree] | None = None,
    duals: PyTree = None,
    confidence: float | None = None,
    *,
    batches: Iterable[PyTree] | None = None,
    mask: Any = None,
    tolerance: Any = None,
    progress: bool | Callable[[str], Any] = True,
    values_fn: Callable[..., PyTree] | None = None,
) -> tuple[Params, Report]:
    """Move a trained model inside its bounds on all the data, raising the loss as little as it can. Not under jit.

    This is feasibility restoration. It does not go on training: a model that is inside already is not moved, and the
    search ends once the loss is no higher than it began. It leaves a margin for rounding the weights to 16 bits,
    unless they are float64. If the bounds cannot be reached, the model is returned as given, and the report says why.

    Args:
        params: A pytree of arrays, or a Flax NNX or Equinox model, which is measured in its inference mode.
        terms: `terms(params)` returns `(loss, values)` on all the data, as for `value_and_grad`. It is compiled. If it
            returns the values alone, the move is the shortest one, whatever that does to the loss.
        duals: The constraints, or the state of `constrained`. They are not changed.
        confidence: Move until the bounds hold on new data with this confidence. The data must be a sample that the
            model was not trained on, and the values must come from `alx.rates` or `alx.mean`. A third of the rows
            then give the direction, only the others are judged, and the loss decides only how far each
            parameter may move.
        batches: The data, in pieces. `terms(params, batch)` is then called on each, and the results are pooled: the
            loss and any plain value as means over rows. One batch at a time goes to the device.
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
    terms, duals = values_fn or terms, _duals(duals)
    if _checks.is_traced((params, duals)):
        raise TypeError("finish was given traced values. Call it outside jit; inside, use alx.project.")
    if not callable(terms):
        raise TypeError(f"terms must be a function of params, but got a {type(terms).__name__}.")
    trainable, model_state, merge = _models.split(params)

    def terms_at(trainable: PyTree, *batch: PyTree) -> PyTree:
        return terms(_models.for_inference(merge(trainable, model_state)), *batch)

    states, problem = named_states(duals), Problem(trainable, terms_at, duals, confidence, mask, batches)

    def show(point: Point) -> None:
        outside = np.sum(point.excess > search.tolerance)
        standing = f"{outside:,} outside, the worst by {point.excess.max():.3g}" if outside else "none outside"
        line = f"finish: pass {problem.passes}, {standing}" + ("" if point.loss is None else f", loss {point.loss:.6g}")
        if progress:
            progress(line) if callable(progress) else print(line, file=sys.stderr, flush=True)

    with np.errstate(all="ignore"):  # A trial step may overflow. The search rejects whatever is not finite.
        origin = problem.at(problem.start)
        if len(problem.batches) > 1:
            problem.check_means()
        search = _search(problem, origin, states, tolerance)
        show(origin)
        nearest, formats = _with_margin(search, origin, _solve(search, origin, show))
        reached = search.worst(nearest) <= 0
        show(nearest)
        conflicts = [] if reached or confidence else _conflicts(search, origin, _candidates(search, origin, states))
    point = nearest if reached else origin
    result = report(duals, problem.structure.unflatten(point.values), tolerance=tolerance, confidence=confidence)
    excess = {name: float(nearest.excess[:, problem.constraint == i].max()) for i, name in enumerate(states)}
    restoration = Restoration(origin.loss, point.loss, point is not origin, formats, excess, conflicts, problem.passes)
    findings = result.findings if reached or result.feasible else (*result.findings, *_failure(restoration, confidence))
    result = dataclasses.replace(result, findings=findings, restoration=restoration)
    return params if point is origin else merge(problem.params(point.x), model_state), result


def _duals(given: PyTree) -> PyTree:
    if any(isinstance(state, ProjectionState) for state in named_states(given).values()):
        raise ValueError(
            "duals holds the state of a projection, whose constraint finish cannot see and would break. Pass the dual "
            "states alone, add alx.equal_to(0.0) or alx.at_most(0.0) for the projection's residual, and return that "
            "residual from terms. Or keep the projected parameters still, with mask=."
        )
    return wrappers[0][1].duals if len(wrappers := nodes(given, ConstrainedState)) == 1 else given


def _search(problem: Problem, origin: Point, states: dict[str, Any], tolerance: Any) -> Search:
    given = [tolerance.get(name) if isinstance(tolerance, dict) else tolerance for name in states]
    allowed = np.concatenate([np.ravel(tolerance_of(*pair)) for pair in zip(states.values(), given, strict=True)])
    # Unless told otherwise, go inside wherever there is an inside.
    allowed = allowed * ((problem.room == 0) | np.array([each is not None for each in given])[problem.constraint])
    # Constraints are compared in shares of their bounds, or of how far they start from them.
    bounds = np.minimum(np.abs([problem.floor, problem.ceiling]), problem.room)
    unit = np.max([problem.greatest_in_constraint(x) for x in (*bounds, *abs(origin.excess))], 0)
    sizes = np.full(origin.x.size, 0.03 * (np.linalg.norm(origin.x) / np.sqrt(origin.x.size) or 1), float)
    is_smooth = all(m.surrogate is None for m in origin.values)
    search = Search(problem, sizes, np.where(unit > 0, unit, 1), allowed, is_smooth)
    if origin.loss is None or search.worst(origin) <= 0:
        return search
    return dataclasses.replace(search, sizes=equilibrate(problem, origin, sizes))


def _solve(search: Search, origin: Point, show: Callable[[Point], None]) -> Point:
    """The cheapest point found inside, or else the nearest. Each stage runs only if those before it fall short."""
    is_too_wide = np.any(origin.excess.sum(0) > 2 * search.tolerance + 1e-9 * search.unit)  # An interval cannot fit.
    if not 0 < search.worst(origin) < np.inf or is_too_wide:
        return origin
    if search.problem.alpha is not None:  # Lowering the loss, or choosing among many points, would fit the judged rows.
        return search.restore(origin)
    point, negligible = search.restore(origin, PATIENCE), abs(origin.loss or 0) * (1e-5 if search.is_smooth else 0.005)
    if search.worst(point) <= 0 and search.cost(origin, point) <= negligible:
        return point
    show(point)
    point = point if search.worst(point) <= 0 or not search.is_smooth else search.restore(point)
    hoped = search.minimize(origin, max(search.cost(origin, point), negligible) or 1)
    point = search.restore(search.best(origin, point, search.restore(hoped)))
    is_poor = search.worst(point) > 0 or search.cost(origin, point) > 2 * max(search.cost(origin, hoped), negligible)
    return search.restore(search.sample(origin, point)) if is_poor and not search.is_smooth else point


def _with_margin(search: Search, origin: Point, point: Point) -> tuple[Point, tuple[str, ...]]:
    """A point nearby that stays inside when it is rounded, and the formats for which it does.

    The margin for bfloat16 may cost 0.5% of the loss. That for float16 may cost 1%, or as much as the move did.
    Parameters in float64 get none, since whoever uses that type wants the digits that a margin would cost.
    """
    if point is origin or search.worst(point) > 0 or point.x.dtype == np.float64:
        return point, ()
    loss, cost = point.loss or 0, (point.loss or 0) - (origin.loss or 0)
    for formats, allowed in ((("float16", "bfloat16"), abs(loss) / 200), (("float16",), max(abs(loss) / 100, cost))):
        strict = dataclasses.replace(search, formats=formats)
        safe = strict.restore(strict.at(point.x))
        if strict.worst(safe) <= 0 and (safe.loss or 0) - loss <= allowed:
            return search.at(safe.x), formats
    return point, ()


def _candidates(search: Search, origin: Point, states: dict[str, Any]) -> dict[str, np.ndarray]:
    """The bounds that a conflict may name, each as a mask over the elements."""
    found: dict[str, np.ndarray] = {}
    for i, (name, state) in enumerate(states.items()):
        own = search.problem.constraint == i
        if 1 < own.sum() <= SEPARATE and origin.values[i].surrogate is None:
            labels = state.names or [", ".join(map(str, index)) for index in np.ndindex(state.shape)]
            found |= {f"{name}[{label}]": own & (own.cumsum() == k + 1) for k, label in enumerate(labels)}
        else:
            found[name] = own
    return found


def _conflicts(search: Search, origin: Point, bounds: dict[str, np.ndarray]) -> list[dict[str, float]]:
    """Each set of bounds that cannot be met together, with the value that each reaches while the others hold.

    A set is found by a deletion filter: drop every bound without which the rest still cannot be met.

    References:
        Chinneck, Feasibility and Infeasibility in Optimization, 2008.
    """

    def attempt(names: Iterable[str], start: Point = origin, relaxed: Any = 0.0) -> Point | None:
        kept = np.any([np.zeros(len(search.unit), bool), *(bounds[name] for name in names)], 0)
        partial = dataclasses.replace(search, relaxed=np.where(kept, relaxed, np.inf))
        point = partial.restore(partial.at(start.x))
        return search.at(point.x) if partial.worst(point) <= 0 else None

    def reach(name: str, others: list[str], point: Point) -> float:
        """Bisect on how far the bound must be moved."""
        low, own = 0.0, bounds[name]
        for _ in range(HALVINGS):
            middle = (low + point.excess[:, own].max()) / 2
            nearer = attempt([name, *others], point, middle * own)
            low, point = (middle, point) if nearer is None else (low, nearer)
        excess = np.where(own, point.excess, -np.inf)
        side, i = np.unravel_index(excess.argmax(), excess.shape)
        return float(search.problem.ceiling[i] + excess[1, i] if side else search.problem.floor[i] - excess[0, i])

    conflicts, left = [], list(bounds)
    while len(left) > 1 and np.isfinite(search.worst(origin)) and attempt(left) is None:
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
    if confidence is not None:
        advice = "With this confidence, the sample may have too few rows for these bounds."
    elif restoration.conflicts:
        advice = "It searches only near that model."
    else:
        advice = "Train for longer, or check that the loss and values are finite, and depend on what may move."
    what = "the values were" if confidence is None else "the confidence intervals reached"
    yield (
        "finish did not reach the bounds, and returned the model that it was given. "
        f"At the nearest point that it found, {what} outside: {outside}. {advice}"
    )
