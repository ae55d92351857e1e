"""`frontier`: `fit` at several bounds, and what each bound costs."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from alx._arrays import PyTree
from alx.diagnostics.reporting import aligned
from alx.diagnostics.rule import named_states
from alx.training.fit import Fit, fit


class Frontier(tuple[Fit, ...]):
    """What `frontier` returns: a `Fit` for each set of bounds, in the order given. It prints as a table.

    Attributes:
        name: The first constraint whose bound differs between the sets.
        bounds: That constraint's bound in each set. Of several numbers, the last that differs: `high`, for `between`.
        losses: Each result's `loss`.
        feasible: Whether each model is shown to meet its bounds.
        slopes: The change in loss per unit of bound from each set to the next. It is NaN unless both are feasible, and
            every bound that differs between them does so by the same amount.
    """

    def __init__(self, results: Sequence[Fit]) -> None:
        sets: list[dict[str, Any]] = [named_states(result.duals) for result in results]
        bounds = {name: np.array([np.ravel(one[name].bound)[::-1] for one in sets], float) for name in sets[0]}
        self.name = max(bounds, key=lambda name: bool(np.ptp(bounds[name], axis=0).any()))
        self.bounds = bounds[self.name][:, np.argmax(np.ptp(bounds[self.name], axis=0) > 0)]
        self.losses = np.array([result.loss for result in results])
        self.feasible = np.array([bool(result.report) for result in results])
        changes, moves = np.diff(self.bounds), abs(np.diff(np.hstack(list(bounds.values())), axis=0))
        is_one_move = (changes != 0) & (np.isclose(moves.T, abs(changes), 1e-3, 0) | (moves.T == 0)).all(0)
        self.slopes = np.diff(np.where(self.feasible, self.losses, np.nan)) / np.where(is_one_move, changes, np.nan)

    def __repr__(self) -> str:
        rows: list[tuple[str, ...]] = [(name := self.name, "value", "loss", "slope", "feasible")]
        for result, slope in zip(self, [np.nan, *self.slopes], strict=True):
            verdict = result.report.constraints[name]
            answer = {True: "yes", False: "no", None: "not enough to judge"}[result.report.feasible]
            numbers = ("-" if np.isnan(x) else f"{x:.4g}" for x in (verdict.value, result.loss, slope))
            rows.append((verdict.bound, *numbers, result.stopped or answer))
        return "\n".join(aligned(rows))


def frontier(
    terms: Callable[..., tuple[Any, PyTree]], params: PyTree, duals: Sequence[PyTree], *args: Any, **options: Any
) -> Frontier:
    """`fit` for each entry of `duals`, from the same `params` and on the same batches, with one compilation.

    The other arguments are those of `fit`. After Ctrl-C, the results so far are returned.

    Example:
        >>> sets = [alx.at_most(bound) for bound in (1.0, 2.0, 4.0)]
        >>> found = alx.frontier(lambda w: ((w - 3) ** 2, w), 0.0, sets, optax.sgd(0.05), 500, progress=False)
        >>> found.losses.round(1).tolist(), found.slopes.round(1).tolist()
        ([4.0, 1.0, 0.0], [-3.0, -0.5])
    """
    if not isinstance(duals, list | tuple) or len({tuple(named_states(one)) for one in duals}) != 1:
        raise TypeError("duals must be a list of the same constraints at different bounds, such as [at_most(1), ...].")
    results = []
    for one in duals:
        results.append(fit(terms, params, one, *args, **options))
        if results[-1].stopped == "interrupted":
            break
    return Frontier(results)
