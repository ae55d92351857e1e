"""`frontier`: what each of several bounds costs in loss."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
import optax
from jax import Array

from alx._trees import PyTree
from alx.diagnostics.rule import named_states
from alx.multipliers.state import DualState
from alx.training.fit import Fit, fit_with
from alx.training.loop import Loop


class Frontier(tuple[Fit, ...]):
    """What `frontier` returns: a `Fit` for each set of bounds, in the order given. It prints as a table."""

    @property
    def name(self) -> str:
        """The first constraint whose bound differs between the sets."""
        return max(named_states(self[0].duals), key=lambda name: bool(np.ptp(self._bounds(name), axis=0).any()))

    @property
    def bounds(self) -> np.ndarray:
        """That constraint's bound in each set. Of several numbers, the last that differs: `high`, for `between`."""
        bounds = self._bounds(self.name)[:, ::-1]
        return bounds[:, np.argmax(np.ptp(bounds, axis=0) > 0)]

    @property
    def losses(self) -> np.ndarray:
        """Each result's `loss`."""
        return np.array([result.loss for result in self])

    @property
    def feasible(self) -> np.ndarray:
        """Whether each model is shown to meet its bounds."""
        return np.array([bool(result.report) for result in self])

    @property
    def slopes(self) -> np.ndarray:
        """The change in loss per unit of bound from each set to the next; NaN unless both are feasible."""
        losses, changes = np.where(self.feasible, self.losses, np.nan), np.diff(self.bounds)
        return np.diff(losses) / np.where(changes == 0, np.nan, changes)

    def _bounds(self, name: str) -> np.ndarray:
        return np.array([np.ravel(cast(DualState, named_states(one.duals)[name]).bound) for one in self], float)

    def __repr__(self) -> str:
        rows: list[tuple[str, ...]] = [(name := self.name, "value", "loss", "slope", "feasible")]
        for result, slope in zip(self, [np.nan, *self.slopes], strict=True):
            verdict = result.report.constraints[name]
            answer = {True: "yes", False: "no", None: "not enough to judge"}[result.report.feasible]
            numbers = ("-" if np.isnan(x) else f"{x:.4g}" for x in (verdict.value, result.loss, slope))
            rows.append((verdict.bound, *numbers, result.stopped or answer))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def frontier(
    terms: Callable[..., tuple[Any, PyTree]],
    params: PyTree,
    duals: Sequence[PyTree],
    optimizer: optax.GradientTransformation,
    steps: int,
    data: PyTree = None,
    *,
    batch_size: int | None = None,
    key: Array | int | None = None,
    tries: int = 1,
    held_out: PyTree = None,
    confidence: float | None = None,
    progress: bool = True,
) -> Frontier:
    """`fit` for each entry of `duals`, from the same `params` and on the same batches, with one compiled loop.

    The other arguments are those of `fit`. After Ctrl-C, the results so far are returned.

    Example:
        >>> sets = [alx.at_most(bound) for bound in (1.0, 2.0, 4.0)]
        >>> found = alx.frontier(lambda w: ((w - 3) ** 2, w), 0.0, sets, optax.sgd(0.05), 500, progress=False)
        >>> found.losses.round(1).tolist(), found.slopes.round(1).tolist()
        ([4.0, 1.0, 0.0], [-3.0, -0.5])
    """
    if not isinstance(duals, list | tuple) or len({tuple(named_states(one)) for one in duals}) != 1:
        raise TypeError("duals must be a list of the same constraints at different bounds, such as [at_most(1), ...].")
    loop, results = Loop(terms, params, optimizer, steps, data, batch_size, key), []
    for one in duals:
        results.append(fit_with(loop, one, tries, held_out, confidence, progress))
        if results[-1].stopped == "interrupted":
            break
    return Frontier(results)
