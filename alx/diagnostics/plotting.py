"""`plot`: a run's metrics, or a frontier, as a figure."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from alx.training.fit import Fit
from alx.training.frontier import Frontier

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def plot(history: Mapping[str, Any] | Sequence[Mapping[str, Any]] | Fit | Frontier) -> "Figure":
    """Draw each constraint's value against its bound, and its multiplier. It needs the `plot` extra.

    Args:
        history: What `metrics` returned at each step: a list of dicts, or one dict of stacked arrays, as
            `lax.scan` gives. An entry called "step" is used as the horizontal axis; others are ignored. It may also
            be the result of `fit`, or that of `frontier`, which is drawn as the loss against the bound.

    Example:
        >>> dual, history = alx.at_most(1.0), []
        >>> for violation in (0.5, 0.2, 0.0):
        ...     dual, _ = alx.observe(dual, violation)
        ...     history.append(alx.metrics(dual))
        >>> [axes.get_ylabel() for axes in alx.plot(history).axes]
        ['constraint', 'multiplier']
    """
    from matplotlib import pyplot

    figure = pyplot.figure(figsize=(5, 3.5), layout="constrained")
    pyplot.close(figure)  # The caller owns it, and a notebook shows it once.
    if isinstance(history, Frontier):
        order = np.argsort(history.bounds)
        bounds, losses, feasible = history.bounds[order], history.losses[order], history.feasible[order]
        axes = figure.add_subplot(xlabel=f"bound on {history.name}", ylabel="loss")
        axes.plot(bounds[feasible], losses[feasible], "o-", label="feasible")
        axes.plot(bounds[~feasible], losses[~feasible], "x", color="C3", label="not shown to be feasible")
        axes.legend(frameon=False).set_visible(not feasible.all())
        return figure
    if isinstance(history, Fit):
        history = history.history
    if not isinstance(history, Mapping):
        if not all(isinstance(entry, Mapping) for entry in history):
            raise TypeError("history must hold what alx.metrics returned at each step, not the states themselves.")
        history = {key: [entry[key] for entry in history] for key in (history[0] if history else ())}
    duals = [key.removesuffix("/multiplier") for key in history if key.endswith("/multiplier")]
    projections = [key.removesuffix("/residual") for key in history if key.endswith("/residual")]
    if not duals + projections:
        raise ValueError(f"history must hold the results of alx.metrics, but its keys are {list(history)}.")

    def series(key: str) -> Any:
        array = np.asarray(history[key], float)
        if array.ndim != 1:
            raise ValueError(f"history[{key!r}] must have one entry per step, but has shape {array.shape}.")
        return array

    grid = figure.add_gridspec(len(duals + projections), 2)
    figure.set_size_inches(9, 0.3 + 2.6 * grid.nrows)
    for row, name in enumerate(duals + projections):
        main = series(f"{name}/value" if name in duals else f"{name}/residual")
        steps = series("step") if "step" in history else np.arange(len(main))
        if name in duals:
            sides = [series(key) for side in ("bound", "low", "high") if (key := f"{name}/{side}") in history]
            _draw_value(figure.add_subplot(grid[row, 0], xlabel="step", ylabel=name), steps, main, sides)
            axes = figure.add_subplot(grid[row, 1], xlabel="step", ylabel="multiplier")
            axes.plot(steps, series(f"{name}/multiplier"), color="C1")
        else:
            axes = figure.add_subplot(grid[row, :], xlabel="step", ylabel=f"{name}: worst residual")
            axes.plot(steps, main)
            axes.set_yscale("symlog", linthresh=1e-8)
            axes.set_ylim(0, 10 * max(main.max(), 1e-5))
    return figure


def _draw_value(axes: Any, steps: Any, value: Any, bounds: list[Any]) -> None:
    width = len(value) // 40  # That of the running mean, which shows the level of a noisy value.
    axes.plot(steps, value, color="C0", alpha=0.25 if width > 1 else 1, label="value")
    if width > 1:
        axes.plot(*(np.convolve(x, np.ones(width) / width, "valid") for x in (steps, value)), "C0", label="mean")
    for i, bound in enumerate(bounds):
        axes.plot(steps, bound, "k--", linewidth=1, label="_" * i + "bound")
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3, frameon=False, borderaxespad=0)
