"""The functions that state a constraint."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from alx import _arrays, _checks, methods
from alx.methods import Method
from alx.multipliers.history import History, Summary
from alx.multipliers.sides import Bound, Kind, checked_bound, checked_multiplier, initial_bounds, scheduled_bounds
from alx.multipliers.state import DualState, checked_method, initial_memory, noting_rounding, signature_of
from alx.multipliers.window import Clock, Window

Shape = int | Sequence[int] | None
Names = Sequence[Any] | None


def init(
    tolerance: Bound,
    multiplier_init: ArrayLike = 0.0,
    penalty_coefficient: float = 0.5,
    relax: bool = True,
) -> DualState:
    """The classic controller for g ≤ tolerance, which is `at_most` with `methods.rectified`.

    With v = g − tolerance, the penalty is λ·[v]₊ + ρ/2·[v]₊² and an update sets λ ← [λ + ρ·mean(v)]₊.
    `observe` updates it only when given `update_examples` or `force`; `value_and_grad` and `constrained` update it at
    every step. This rectified penalty is not the smooth Powell-Hestenes-Rockafellar one, `methods.phr`: its kink makes
    λ settle above the KKT multiplier.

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
    return _state("at_most", {"tolerance": tolerance}, None, method, multiplier_init, None)


def at_most(
    bound: Bound,
    *,
    shape: Shape = None,
    method: Method | None = None,
    multiplier_init: ArrayLike = 0.0,
    names: Names = None,
) -> DualState:
    """The constraint g ≤ bound, whose violation is g − bound.

    Args:
        bound: A number, an array with a bound for each element, or an Optax schedule of the number of updates.
        shape: The shape of g, with one multiplier per element. By default the bound's.
        method: A rule from `alx.methods`. By default `auto`, which needs no tuning.
        multiplier_init: The first λ.
        names: A label for each element, for the report. Its shape is the default `shape`.

    Example:
        >>> duals = {"latency": alx.at_most(2.0), "errors": alx.at_most(0.1, shape=3)}
        >>> duals["errors"].multiplier.shape
        (3,)
    """
    return _state("at_most", {"bound": bound}, shape, method, multiplier_init, names)


def at_least(
    bound: Bound,
    *,
    shape: Shape = None,
    method: Method | None = None,
    multiplier_init: ArrayLike = 0.0,
    names: Names = None,
) -> DualState:
    """The constraint g ≥ bound, whose violation is bound − g. The arguments are those of `at_most`.

    Example:
        >>> float(alx.penalty(alx.at_least(1.0), 0.75)[1])
        0.25
    """
    return _state("at_least", {"bound": bound}, shape, method, multiplier_init, names)


def equal_to(
    bound: Bound,
    *,
    shape: Shape = None,
    method: Method | None = None,
    multiplier_init: ArrayLike = 0.0,
    names: Names = None,
) -> DualState:
    """The constraint g = bound, with violation g − bound and a signed λ. The arguments are `at_most`'s.

    Example:
        >>> float(alx.penalty(alx.equal_to(1.0), 0.75)[1])
        -0.25
    """
    return _state("equal_to", {"bound": bound}, shape, method, multiplier_init, names)


def between(
    low: Bound, high: Bound, *, shape: Shape = None, method: Method | None = None, names: Names = None
) -> DualState:
    """The constraint low ≤ g ≤ high, as two inequalities.

    The violation is (low − g, g − high), on a trailing axis. λ has the shape of g: it is positive when
    `high` binds and negative when `low` does. Both must be finite; for one side use `at_most` or
    `at_least`. Prefer this to a bound on abs(g), which a minibatch's noise inflates. The other arguments are
    those of `at_most`.

    Example:
        >>> alx.penalty(alx.between(-1.0, 1.0), 1.5)[1].tolist()
        [-2.5, 0.5]
    """
    return _state("between", {"low": low, "high": high}, shape, method, 0.0, names)


def _state(
    kind: Kind, sides: dict[str, Bound], shape: Shape, method: Method | None, multiplier_init: ArrayLike, names: Names
) -> DualState:
    method = checked_method(methods.auto() if method is None else method)
    shape = _shape(np.shape(names) if shape is None and names is not None else shape, initial_bounds(sides))
    if names is not None and np.shape(names) != shape:
        raise ValueError(f"names has shape {np.shape(names)}, but the constraint has shape {shape}.")
    bound, schedules = checked_bound(kind, sides, shape)
    multiplier = checked_multiplier("multiplier_init", kind, multiplier_init, shape)
    if _checks.is_traced((method, multiplier)):
        # A traced setting cannot be refused. A bad one is NaN, and turns the bound, and so the penalty, to NaN.
        bound = _checks.poison(_arrays.all_finite(method) & jnp.isfinite(multiplier), bound)
    state = DualState(
        side_multiplier=multiplier,
        stored_bound=bound,
        window=Window.empty(bound.shape),
        memory=initial_memory(kind, method, multiplier),
        history=History.empty(shape),
        method=method,
        shared_memory=method.init_shared(),
        clock=Clock.at_start(),
        summary=Summary.at_start(),
        scheduled=scheduled_bounds(schedules, jnp.zeros((), jnp.int32), len(shape)),
        signature=signature_of(kind, schedules, method),
        kind=kind,
        names=None if names is None else tuple(map(str, np.ravel(names))),
        schedules=schedules,
    )
    return noting_rounding(_arrays.copy(state), sides)


def _shape(shape: Shape, sides: dict[str, Any]) -> tuple[int, ...]:
    if shape is None:
        shapes = [array.shape for array in sides.values()]
        try:
            shape = np.broadcast_shapes(*shapes)
        except ValueError as error:
            raise ValueError(f"low and high must broadcast together, but have shapes {shapes}.") from error
    sizes = np.atleast_1d(shape)
    if sizes.size and (sizes.ndim > 1 or sizes.dtype.kind not in "iu" or sizes.min() < 1):
        raise ValueError(f"shape must be a positive int or a tuple of them, but got {shape!r}.")
    return tuple(sizes.tolist())
