"""The functions that state a constraint."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from alx import _checks, _trees, methods
from alx.methods import Method
from alx.multipliers.ledger import Ledger
from alx.multipliers.state import Clock, DualState, Kind, cells_of, per_cell

Shape = int | Sequence[int] | None


def init(
    tolerance: ArrayLike,
    multiplier_init: ArrayLike = 0.0,
    penalty_coefficient: float = 0.5,
    relax: bool = True,
) -> DualState:
    """The classic controller for g ≤ tolerance, which is `at_most` with `methods.rectified`.

    With v = g − tolerance, the penalty is λ·[v]₊ + ρ/2·[v]₊² and an update sets λ ← [λ + ρ·mean(v)]₊.
    It updates only when `observe` is given `update_examples` or `force`. This rectified penalty is not
    the smooth Powell-Hestenes-Rockafellar one, `methods.phr`: its kink makes λ settle above the KKT
    multiplier.

    Args:
        tolerance: The bound on g.
        multiplier_init: The first λ.
        penalty_coefficient: ρ, which is also the dual step.
        relax: If false, λ can only rise. Under noise it then rises without bound.

    Example:
        >>> dual = alx.init(tolerance=0.2)
        >>> penalty, violation = alx.penalty(dual, 0.6)
        >>> dual, updated = alx.observe(dual, violation, force=True)
        >>> print(f"{penalty:.2f} {dual.multiplier:.2f} {updated}")
        0.04 0.20 True
    """
    method = methods.rectified(penalty_coefficient, relax)
    return _state("at_most", {"tolerance": tolerance}, None, method, multiplier_init)


def at_most(
    bound: ArrayLike, *, shape: Shape = None, method: Method | None = None, multiplier_init: ArrayLike = 0.0
) -> DualState:
    """The constraint g ≤ bound, whose violation is g − bound.

    Args:
        bound: A number, or an array with a bound for each element.
        shape: The shape of g, with one multiplier per element. By default the bound's.
        method: A rule from `alx.methods`. By default `auto`, which needs no tuning.
        multiplier_init: The first λ.

    Example:
        >>> duals = {"latency": alx.at_most(2.0), "errors": alx.at_most(0.1, shape=3)}
        >>> duals["errors"].multiplier.shape
        (3,)
    """
    return _state("at_most", {"bound": bound}, shape, method, multiplier_init)


def at_least(
    bound: ArrayLike, *, shape: Shape = None, method: Method | None = None, multiplier_init: ArrayLike = 0.0
) -> DualState:
    """The constraint g ≥ bound, whose violation is bound − g. The arguments are those of `at_most`.

    Example:
        >>> float(alx.penalty(alx.at_least(1.0), 0.75)[1])
        0.25
    """
    return _state("at_least", {"bound": bound}, shape, method, multiplier_init)


def equal_to(
    bound: ArrayLike, *, shape: Shape = None, method: Method | None = None, multiplier_init: ArrayLike = 0.0
) -> DualState:
    """The constraint g = bound, with violation g − bound and a signed λ. The arguments are `at_most`'s.

    Example:
        >>> float(alx.penalty(alx.equal_to(1.0), 0.75)[1])
        -0.25
    """
    return _state("equal_to", {"bound": bound}, shape, method, multiplier_init)


def between(low: ArrayLike, high: ArrayLike, *, shape: Shape = None, method: Method | None = None) -> DualState:
    """The constraint low ≤ g ≤ high, as two inequalities.

    The violation is (low − g, g − high), on a trailing axis. λ has the shape of g: it is positive when
    `high` binds and negative when `low` does. Both must be finite; for one side use `at_most` or
    `at_least`. Prefer this to a bound on abs(g), which a minibatch's noise
    inflates. `shape` and `method` are as in `at_most`.

    Example:
        >>> alx.penalty(alx.between(-1.0, 1.0), 1.5)[1].tolist()
        [-2.5, 0.5]
    """
    return _state("between", {"low": low, "high": high}, shape, method, 0.0)


def _state(kind: Kind, limits: dict[str, Any], shape: Shape, method: Method | None, start: Any) -> DualState:
    method = methods.auto() if method is None else method
    if not isinstance(method, Method):
        raise TypeError(f"method must be a dual rule such as alx.methods.phr(), but got {method!r}.")
    method = _trees.copy(method)
    arrays = {name: _checks.finite(name, value) for name, value in limits.items()}
    shape = _shape(shape, arrays)
    sides = [_broadcast(name, array, shape) for name, array in arrays.items()]
    start = _broadcast("multiplier_init", _checks.finite("multiplier_init", start), shape)
    valid = abs(start) < np.inf
    if kind == "between":
        valid = valid & _checks.require(sides[0] <= sides[1], "low", sides[0], f"at most high, {limits['high']}")
    elif kind != "equal_to":
        valid = valid & _checks.require(start >= 0, "multiplier_init", start, "at least 0 for an inequality")
    # A traced setting that would have been refused turns the bound, and so the penalty, to NaN.
    valid = _trees.all_finite(method) & valid
    sides = [jnp.where(valid, side, jnp.nan) for side in sides]
    bound = jnp.stack(sides, -1) if kind == "between" else sides[0]
    state = DualState(
        multiplier=jnp.array(start),
        bound=bound,
        method=method,
        memory=None,
        overlap=jnp.zeros(shape) if kind == "between" else None,
        ledger=jnp.zeros((*bound.shape, len(Ledger._fields))),
        clock=jnp.zeros(len(Clock._fields)),
        kind=kind,
    )
    memory = per_cell(lambda multiplier: method.init(multiplier, kind == "equal_to"), bound)
    return state.replace(memory=_trees.copy(memory(cells_of(state).multiplier)))


def _shape(shape: Any, limits: dict[str, Any]) -> tuple[int, ...]:
    if shape is None:
        shapes = [array.shape for array in limits.values()]
        try:
            shape = np.broadcast_shapes(*shapes)
        except ValueError as error:
            raise ValueError(f"low and high must broadcast together, but have shapes {shapes}.") from error
    sizes = np.atleast_1d(shape)
    if sizes.size and (sizes.ndim > 1 or sizes.dtype.kind not in "iu" or sizes.min() < 1):
        raise ValueError(f"shape must be a positive int or a tuple of them, but got {shape!r}.")
    return tuple(sizes.tolist())


def _broadcast(name: str, array: Any, shape: tuple[int, ...]) -> Any:
    try:
        return (jnp if isinstance(array, jax.Array) else np).broadcast_to(array, shape)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{name} has shape {array.shape}, which does not broadcast to the constraint's shape {shape}."
        ) from error
