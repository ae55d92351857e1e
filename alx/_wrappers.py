"""What the Optax wrappers `constrained` and `projected` share."""

from typing import Any, NamedTuple

import optax
from jax import Array

from alx._arrays import PyTree, nodes

LINE_SEARCHES = (optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState)


class ConstrainedState(NamedTuple):
    """The state of `constrained`.

    Attributes:
        duals: The dual states, in the structure given.
        skipped: Steps skipped because a constraint or a gradient was not finite.
        inner_state: The inner optimizer's state. With a line search, that is at `inner_state.inner_state`,
            beside the outer iteration in progress, `inner_state.round`.
    """

    duals: PyTree
    skipped: Array
    inner_state: optax.OptState


def inner_optimizer(
    optimizer: optax.GradientTransformation | optax.MultiSteps,
) -> optax.GradientTransformationExtraArgs:
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"optimizer must be an Optax transformation such as optax.adam(1e-3), but got {optimizer!r}.")
    if isinstance(getattr(optimizer.update, "__self__", None), optax.MultiSteps):
        # It passes extra arguments on, but its type does not say so, and Optax would drop them.
        return optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)
    return optax.with_extra_args_support(optimizer)


def refuse_private(state: optax.OptState, wrapper: str) -> None:
    if nodes(state, optax.contrib.DifferentiallyPrivateAggregateState):
        raise ValueError(
            "optimizer is differentially private, and takes a gradient for each example. Aggregate first: "
            f"optax.chain(optax.contrib.differentially_private_aggregate(...), alx.{wrapper}(optax.sgd(...), ...))."
        )


def check_functions(**functions: object) -> None:
    for name, function in functions.items():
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
