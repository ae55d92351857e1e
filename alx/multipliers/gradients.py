"""`value_and_grad`: a constrained step in one call."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol, TypeVar, Unpack

import jax
import jax.numpy as jnp
from jax import Array, lax

from alx import _checks, _replicas, _trees
from alx._replicas import AxisName
from alx._trees import PyTree
from alx.measurement.measurement import Measurement, checked
from alx.measurement.pooling import over_replicas
from alx.methods.protocol import Reading
from alx.multipliers.penalty import differentiable, terms_of, total
from alx.multipliers.readings import readings_when_due
from alx.multipliers.state import pair_up
from alx.multipliers.update import CadenceOptions, Duals, observe

T = TypeVar("T")


class Step(Protocol):
    def __call__(
        self, params: PyTree, duals: Duals, *args: Any, **cadence: Unpack[CadenceOptions]
    ) -> tuple[Any, PyTree, Duals]: ...


def value_and_grad(terms: Callable[..., Any], has_aux: bool = False, axis_name: AxisName = None) -> Step:
    """`penalty`, `jax.grad` and `observe` in one call. It is the way to get the most from `auto`.

    Now and then it also takes the loss's and each constraint's gradient apart, on the same batch, and hands
    `observe` a reading of them. That is about 55 times in the first 3,000 steps, and once in 200 after.

    Args:
        terms: `terms(params, *args)` returns the loss and what `penalty` takes. The loss may be a `Measurement`
            with a surrogate, as in a policy gradient.
        has_aux: Whether `terms` returns a third thing, to be passed on as it is.
        axis_name: The replica axis. The loss, the values and the gradient are all reduced over it.

    Returns:
        A function `(params, duals, *args) -> (loss, grads, duals)`, with `(loss, aux)` first if `has_aux`. `grads`
        is the gradient of the loss plus the penalty, `loss` has no penalty in it, and `duals` has observed this
        batch. It takes `num_examples`, `update_examples`, `world_size` and `force` by keyword, for `observe`.

    Example:
        >>> step = alx.value_and_grad(lambda w, target: ((w - target) ** 2, w))
        >>> loss, gradient, dual = step(2.0, alx.at_most(1.0, multiplier_init=0.5), 3.0)
        >>> float(loss), float(gradient), int(dual.clock.updates)
        (1.0, -1.5, 1)
    """
    if not callable(terms):
        raise TypeError(f"terms must be a function of (params, *args) that returns (loss, values), but got {terms!r}.")

    def step(params: PyTree, duals: Duals, *args: Any, **cadence: Unpack[CadenceOptions]) -> tuple[Any, PyTree, Duals]:
        def evaluate(params: PyTree) -> tuple[Array, PyTree, Any]:
            loss, values, *aux = _returned(terms(params, *args), has_aux)
            return _pooled_loss(loss, axis_name), values, aux

        loss, _, aux, grads, violations, reading = differentiate(evaluate, params, duals, axis_name)
        duals, _ = observe(duals, violations, loss=loss, reading=reading, axis_name=axis_name, **cadence)
        return (loss, *aux) if has_aux else loss, grads, duals

    return step


def differentiate(
    evaluate: Callable[[PyTree], tuple[Array, PyTree, Any]],
    params: PyTree,
    duals: PyTree,
    axis_name: AxisName,
    finish: Callable[[PyTree, Array], PyTree] = lambda gradient, share: gradient,
) -> tuple[Array, Array, Any, PyTree, PyTree, PyTree]:
    """Differentiate `evaluate`, which returns a pooled loss, the values and anything else. It is called once.

    Returns the loss, the penalty, that third thing, the gradient of loss + penalty, the violations and the
    readings. Every gradient goes through `finish`, along with how much of the loss is in it.
    """
    entries, structure = pair_up(duals, None, "duals")

    def outputs(params: PyTree) -> tuple[tuple[Array, Array], Any]:
        loss, values, aux = evaluate(params)
        terms, _ = terms_of(duals, values, axis_name)
        parts = jnp.stack([loss, *(term.pressure for term in terms)])
        aux = jax.tree.map(lambda leaf: leaf if _checks.is_traced(leaf) else Constant(leaf), aux)
        return (parts, total(terms)), (loss, aux, [term.violation for term in terms])

    # Compiled, a reading runs the forward pass again. To share that, every step would have to store all of it.
    shared = None if _checks.is_traced((params, duals)) else jax.vjp(outputs, params, has_aux=True)
    traced_once = jax.jit(outputs)

    def descend(mix: Array, of_penalty: float) -> tuple[PyTree, Array, Any]:
        (parts, penalty), pull, rest = shared or jax.vjp(traced_once, params, has_aux=True)
        (gradient,) = pull((jnp.zeros_like(parts) + mix, jnp.zeros_like(penalty) + of_penalty))
        return finish(_replicas.mean_gradient(gradient, axis_name), mix[0]), penalty, rest

    readings = readings_when_due([dual for _, dual, _ in entries], lambda mix: descend(mix, 0.0)[0])
    loss_alone = jnp.zeros(len(entries) + 1).at[0].set(1)
    grads, penalty, (loss, aux, violations) = _after(readings, lambda: descend(loss_alone, 1.0))
    aux = _trees.edit_nodes(aux, Constant, lambda constant: constant.value)
    return loss, penalty, aux, grads, structure.unflatten(violations), structure.unflatten(readings)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Constant:
    """Carries what is not traced, and may be no array, out of a traced function."""

    value: Any


def _after(readings: list[Reading | None], function: Callable[[], T]) -> T:
    """`function()`, in a branch that waits for the readings. XLA would else need memory for both at once."""
    ratios = [reading.ratio for reading in readings if reading]
    if not _checks.is_traced(ratios):
        return function()
    never = (jnp.array(ratios) < 0).any()
    return lax.cond(never, lambda: jax.tree.map(_blank, function()), function)


def _blank(leaf: Any) -> Any:
    """Typed as `leaf` is, without the work of computing it."""
    return leaf if getattr(leaf, "dtype", None) == jax.dtypes.float0 else jnp.zeros_like(leaf)


def _returned(result: Any, has_aux: bool) -> tuple[Any, ...]:
    if not isinstance(result, tuple | list) or len(result) != 2 + has_aux:
        expected = "(loss, values, aux), as has_aux is True" if has_aux else "(loss, values). For a third, set has_aux"
        got = f"{len(result)} things" if isinstance(result, tuple | list) else f"a {type(result).__name__}"
        raise TypeError(f"terms returned {got}, but must return {expected}.")
    return tuple(result)


def _pooled_loss(loss: Any, axis_name: AxisName) -> Array:
    _checks.single_float("The loss", loss.value if isinstance(loss, Measurement) else loss)
    (measured,), _ = over_replicas([checked("The loss", loss, ())], None, axis_name)
    return differentiable(measured.value, measured.surrogate)
