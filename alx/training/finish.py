"""`finish`: from a model near its bounds to one inside them."""

import dataclasses
import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from alx import _checks
from alx._trees import PyTree, nodes
from alx.diagnostics.reporting import Report, report
from alx.diagnostics.search import named_states
from alx.training.landscape import Landscape
from alx.training.search import Search
from alx.wrappers.constrained import ConstrainedState

Params = TypeVar("Params")


def finish(
    params: Params,
    values_fn: Callable[..., PyTree],
    duals: PyTree,
    confidence: float | None = None,
    *,
    batches: Iterable[PyTree] | None = None,
    mask: Any = None,
    tolerance: Any = None,
    progress: bool | Callable[[str], Any] = True,
) -> tuple[Params, Report]:
    """Move a trained model the least distance at which it meets its bounds on all the data. Call it outside jit.

    Hard values say how far to go, and surrogates which way. A model that is inside already is not moved. If the
    bounds cannot be reached, the point that came nearest is returned, and the report says so.

    Args:
        params: Any pytree of arrays.
        values_fn: `values_fn(params)` returns what `penalty` takes, measured on all the data. It is compiled.
        duals: The constraints, or the state of `constrained`. They are not changed.
        confidence: Move until the bounds hold on new data with this confidence. The data must be a sample that the
            model was not trained on, and the values must come from `alx.rates` or `alx.mean`. A third of the rows
            then say which way, and only the others are judged.
        batches: The data, in pieces. `values_fn(params, batch)` is then called on each, and the results are pooled:
            a plain value as a mean over rows. They stay on the host, and one at a time goes to the device.
        mask: Which leaves may move, as in `optax.masked`.
        tolerance: As in `report`. By default an inequality is brought strictly inside.
        progress: Whether to write a line to stderr at each step, or a function to give the line to.

    Returns:
        The parameters, and the `Report` on them.

    Example:
        >>> w, report = alx.finish(jnp.array([3.0, 4.0]), jnp.linalg.norm, alx.at_most(1.0), progress=False)
        >>> print(f"{w[0]:.1f} {w[1]:.1f} {report.feasible}")
        0.6 0.8 True
    """
    if _checks.is_traced((params, duals)):
        raise TypeError("finish was given traced values. Call it outside jit; inside, use alx.project.")
    if not callable(values_fn):
        raise TypeError(f"values_fn must be a function of params, but got a {type(values_fn).__name__}.")
    if len(wrappers := nodes(duals, ConstrainedState)) == 1:
        duals = wrappers[0][1].duals
    tolerances = [tolerance.get(name) if isinstance(tolerance, dict) else tolerance for name in named_states(duals)]
    landscape = Landscape(params, values_fn, duals, tolerances, confidence, mask, batches)
    search = Search(landscape, progress if callable(progress) else _to_stderr if progress else lambda line: None)
    point = search.run()
    result = report(duals, landscape.structure.unflatten(point.values), tolerance=tolerance, confidence=confidence)
    if search.worst(point) > 0 and not result.feasible:
        finding = (
            f"finish did not reach the bounds in {landscape.passes} passes, and returned the point that came nearest, "
            "which may be a worse model than the one it was given. "
            "A model that is far from them needs more training first. Else check that the values are finite and have "
            "a gradient, that any mask leaves enough free, and that the bounds can be met together"
            + ("." if confidence is None else " with this confidence on so few rows.")
        )
        result = dataclasses.replace(result, findings=(*result.findings, finding))
    return landscape.params(point.move), result


def _to_stderr(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
