"""What the Optax wrappers `constrained` and `projected` share."""

import abc
from collections.abc import Callable
from typing import Any

import optax

from alx._trees import PyTree, nodes

LINE_SEARCHES = (optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState)


class AddsGradient(abc.ABC):  # noqa: B024
    """Marks the state of a wrapper that adds to the gradient, and so has to run before any projection of it."""


def inner_optimizer(
    optimizer: optax.GradientTransformation | optax.MultiSteps,
) -> optax.GradientTransformationExtraArgs:
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"optimizer must be an Optax transformation such as optax.adam(1e-3), but got {optimizer!r}.")
    if isinstance(getattr(optimizer.update, "__self__", None), optax.MultiSteps):
        # It passes extra arguments on, but its type does not say so, and Optax would drop them.
        return optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)
    return optax.with_extra_args_support(optimizer)


def refuse(state: optax.OptState, reasons: dict[type | tuple[type, ...], str], wrapper: str) -> None:
    """Raise if `state` holds one of the types in `reasons`, or one that no wrapper can take."""
    private = (
        "is differentially private, and takes a gradient for each example. Aggregate first: "
        f"optax.chain(optax.contrib.differentially_private_aggregate(...), alx.{wrapper}(optax.sgd(...), ...))."
    )
    for kind, reason in (reasons | {optax.contrib.DifferentiallyPrivateAggregateState: private}).items():
        if nodes(state, kind):
            raise ValueError(f"optimizer {reason}")


def check_function(name: str, function: object) -> None:
    if not callable(function):
        raise TypeError(f"{name} must be a function of (params, *constraint_args), but got {function!r}.")


def constraint_args(params: PyTree, extra_args: dict[str, Any]) -> tuple[PyTree, ...]:
    """Check what an update was given, and return the constraint's arguments after `params`."""
    if params is None:
        raise ValueError("params is None, but the constraint needs it: call update(grads, opt_state, params).")
    args = extra_args.get("constraint_args", ())
    if type(args) not in (tuple, list):
        raise TypeError(
            f"constraint_args must be a tuple, but got a {type(args).__name__}. "
            "For one argument write constraint_args=(batch,)."
        )
    return tuple(args)


def call(function: Callable[..., PyTree], params: PyTree, args: tuple[PyTree, ...]) -> PyTree:
    try:
        return function(params, *args)
    except TypeError as error:
        error.add_note(f"The constraint was called with params and the {len(args)} constraint_args given to update.")
        raise
