"""`value_and_grad`: `penalty`, `jax.grad` and `observe` in one call, with readings of the gradients.

A reading compares the loss's gradient with a constraint's gradient. Their ratio tells the default method how large λ
must be to matter. It costs extra backward passes, so it is taken on few steps.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from alx import _arrays, _checks, _models, _replicas
from alx._arrays import PyTree, is_inexact, ratio, select
from alx._replicas import AxisName
from alx.measurement.measurement import Measurement, checked
from alx.measurement.pooling import over_replicas
from alx.methods.protocol import Reading
from alx.multipliers.penalty import differentiable, parts_of, total
from alx.multipliers.state import DualState, pair_up
from alx.multipliers.update import Batch, Duals, observe_batch

READING_GROWTH = 1 / 8  # The gradients are read again when the run has grown by this share of its length,
LONGEST_GAP = 200  # or after this many steps, if that comes first.


class Step(Protocol):
    def __call__(self, params: PyTree, duals: Duals, *args: Any, **kwargs: Any) -> tuple[Any, PyTree, Duals]: ...


def value_and_grad(terms: Callable[..., Any], has_aux: bool = False, axis_name: AxisName = None) -> Step:
    """`penalty`, `jax.grad` and `observe` in one call. It is the way to get the most from `auto`.

    On a few steps it also takes the loss's and each constraint's gradient separately, on the same batch, and gives
    `observe` a comparison of them (see `read_gradients`). That is about 55 times in the first 3,000 steps, and once
    in 200 after. Each of n states is read √n times less often.

    `params` may be a Flax NNX or Equinox model. The gradient is then that of `nnx.value_and_grad` or
    `eqx.filter_value_and_grad`, and NNX objects among the arguments are updated in place, as NNX does.

    Args:
        terms: `terms(params, *args, **kwargs)` returns the loss and what `penalty` takes. The loss may be a
            `Measurement` with a surrogate, as in a policy gradient. Its side effects happen once a step.
        has_aux: Whether `terms` returns a third thing, to be passed on as it is.
        axis_name: The replica axis. The loss, the values and the gradient are all reduced over it.

    Returns:
        A function `(params, duals, *args, **kwargs) -> (loss, grads, duals)`, with `(loss, aux)` first if `has_aux`.
        `grads` is the gradient of the loss plus the penalty, `loss` has no penalty in it, and `duals` has observed
        this batch. Five keywords are its own, and all others go to `terms`. `num_examples`, `update_examples`,
        `world_size` and `force` are for `observe`; given neither `update_examples` nor `force`, a method with no
        cadence updates at every step. `loss_scale` is for float16: the backward pass is multiplied by it, and `grads`
        is divided by it again.

    Example:
        >>> step = alx.value_and_grad(lambda w, target: ((w - target) ** 2, w))
        >>> loss, gradient, dual = step(2.0, alx.at_most(1.0, multiplier_init=0.5, method=alx.methods.pid()), 3.0)
        >>> float(loss), float(gradient), int(dual.clock.updates)
        (1.0, -1.5, 1)
    """
    if not callable(terms):
        raise TypeError(f"terms must be a function of (params, *args) that returns (loss, values), but got {terms!r}.")

    def step(
        params: PyTree,
        duals: Duals,
        *args: Any,
        num_examples: ArrayLike = 1,
        update_examples: int | None = None,
        world_size: int = 1,
        force: ArrayLike | None = None,
        loss_scale: ArrayLike | None = None,
        **kwargs: Any,
    ) -> tuple[Any, PyTree, Duals]:
        (trainable, *others), model_state, merge = _models.split((params, args, kwargs))

        def evaluate(trainable: PyTree) -> tuple[Array, PyTree, Any]:
            model, args, kwargs = merge((trainable, *others), model_state)
            loss, values, *aux = checked_result(terms(model, *args, **kwargs), has_aux)
            return pooled_loss(loss, axis_name), values, (_models.split((model, args, kwargs))[1], *aux)

        found = differentiate(evaluate, trainable, duals, axis_name, loss_scale=loss_scale)
        _models.update((params, args, kwargs), found.aux[0])
        batch = Batch.of(num_examples, False if force is None else force, found.loss)
        cadence = update_examples, world_size, axis_name
        duals, _ = observe_batch(
            duals, found.violations, batch, found.readings, *cadence, fallback_cadence=1 if force is None else 0
        )
        return (found.loss, found.aux[1]) if has_aux else found.loss, found.grads, duals

    return step


def checked_result(result: Any, has_aux: bool) -> tuple[Any, ...]:
    if not isinstance(result, tuple | list) or len(result) != 2 + has_aux:
        expected = "(loss, values, aux), as has_aux is True" if has_aux else "(loss, values). For a third, set has_aux"
        got = f"{len(result)} things" if isinstance(result, tuple | list) else f"a {type(result).__name__}"
        raise TypeError(f"terms returned {got}, but must return {expected}.")
    return tuple(result)


def pooled_loss(loss: ArrayLike | Measurement, axis_name: AxisName) -> Array:
    _checks.single_float("The loss", loss.value if isinstance(loss, Measurement) else loss)
    measured = over_replicas(checked("The loss", loss, ()), axis_name)
    return differentiable(measured.value, measured.surrogate)


class Differentiated(NamedTuple):
    """What `differentiate` returns. `grads` is the gradient of loss + penalty."""

    loss: Array
    penalty: Array
    aux: Any
    grads: PyTree
    violations: PyTree
    readings: PyTree


def differentiate(
    evaluate: Callable[[PyTree], tuple[Array, PyTree, Any]],
    params: PyTree,
    duals: PyTree,
    axis_name: AxisName,
    add_loss_gradient: Callable[[PyTree, Array], PyTree] = lambda gradient, loss_weight: gradient,
    loss_scale: ArrayLike | None = None,
) -> Differentiated:
    """Differentiate the loss plus the penalty, and take the readings that are due.

    `evaluate(params)` returns the pooled loss, the constrained values and anything else. It is traced once.
    `add_loss_gradient(gradient, loss_weight)` is applied to each gradient. It is for `constrained`, which is given the
    loss's gradient and does not compute it.
    """
    entries, structure = pair_up(duals, None, "duals")
    scale = 1.0 if loss_scale is None else _checks.single_float("loss_scale", loss_scale)

    def outputs(params: PyTree) -> tuple[Array, Any]:
        loss, values, aux = evaluate(params)
        parts, _ = parts_of(duals, values, axis_name)
        aux = jax.tree.map(lambda leaf: leaf if _checks.is_traced(leaf) else _Static(leaf), aux)
        terms = jnp.stack([loss, *(part.pressure for part in parts), total(parts)])
        return terms, (loss, terms[-1], aux, [part.violation for part in parts])

    forward = _forward_pass(outputs, params, is_traced=_checks.is_traced((params, duals)))

    def gradient_of(weights: Array) -> tuple[PyTree, Any]:
        """The gradient of weights · (the loss, each state's pressure, the penalty), and the forward pass's results."""
        terms, vjp, results = forward()
        # Adding to zeros gives the cotangent the sharding and the replica axes of the terms.
        gradient = _replicas.mean_gradient(vjp(jnp.zeros_like(terms) + scale * weights)[0], axis_name)
        if loss_scale is not None:
            gradient = jax.tree.map(lambda g: _divided(g, scale) if is_inexact(g) else g, gradient)
        return add_loss_gradient(gradient, weights[0]), results

    grads, (loss, penalty, aux, violations), readings = _backward_passes([dual for _, dual, _ in entries], gradient_of)
    aux = _arrays.edit_nodes(aux, _Static, lambda static: static.value)
    return Differentiated(loss, penalty, aux, grads, structure.unflatten(violations), structure.unflatten(readings))


def _divided(gradient: Array, scale: ArrayLike) -> Array:
    with jax.numpy_dtype_promotion("standard"):  # The scale itself may be too large for float16.
        return (gradient / scale).astype(gradient.dtype)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class _Static:
    """Carries a part of `aux` that is not traced, such as a string, out of a traced function."""

    value: Any


def _forward_pass(outputs: Callable[[PyTree], Any], params: PyTree, is_traced: bool) -> Callable[[], Any]:
    """A function that returns `jax.vjp(outputs, params)`, for each gradient to call.

    In a compiled step, each call runs the forward pass again. Sharing one pass would make every step store all of its
    intermediate values, even a step with no reading. One pass is shared outside jit, where nothing is gained by
    repeating it, and when it has side effects, which must happen once. A collective over replicas is no side effect.
    """
    if is_traced:
        outputs = jax.jit(outputs)
        if all(type(effect).__name__ == "NamedAxisEffect" for effect in outputs.trace(params).jaxpr.effects):
            return lambda: jax.vjp(outputs, params, has_aux=True)
    shared = jax.vjp(outputs, params, has_aux=True)
    return lambda: shared


def read_gradients(loss_gradient: PyTree, pressure_gradient: PyTree) -> Reading:
    """Compare two gradients, for `observe(reading=...)` in a step that you build by hand.

    `value_and_grad` and `constrained` do this by themselves. It need not be done at every step: they read at each
    of the first eight, then whenever the run has grown by an eighth, and at least once in 200.

    Args:
        loss_gradient: The gradient of the loss alone. With replicas, both gradients must already be averaged.
        pressure_gradient: The gradient of one state's `pressure`.

    Example:
        >>> dual, w = alx.at_most(1.0), jnp.array([0.6, 0.8])
        >>> q = jax.grad(lambda w: alx.pressure(dual, w @ w))(w)
        >>> reading = alx.read_gradients(w - jnp.array([1.2, 1.6]), q)
        >>> print(f"{reading.ratio:.2f} {reading.opposition:.2f}")
        0.50 1.00
        >>> dual, _ = alx.observe(dual, 0.0, reading=reading)
    """
    pairs = zip(jax.tree.leaves(loss_gradient), jax.tree.leaves(pressure_gradient), strict=True)
    sums = [_weighted_sums(p, q) for p, q in pairs if is_inexact(p) and is_inexact(q)]
    weight, log_p, log_q, alignment = jnp.sum(jnp.array(sums, float).reshape(-1, 4), 0)

    def geometric_mean(logarithms: Array) -> Array:
        return jnp.where(weight == 0, 0, jnp.exp(ratio(logarithms, weight)))

    return Reading(geometric_mean(log_p - log_q), -ratio(alignment, weight), geometric_mean(log_q), jnp.array(True))


@jax.jit
def _weighted_sums(p: Array, q: Array) -> list[Array]:
    """With the weights w = √|p·q|: Σw, Σw·log|p|, Σw·log|q| and Σw·sign(p·q)."""
    p, q = (jnp.asarray(x, complex if jnp.iscomplexobj(x) else float) for x in (p, q))
    weight = jnp.sqrt(abs(p)) * jnp.sqrt(abs(q))
    logs = [jnp.log(jnp.where(weight == 0, 1, abs(x))) for x in (p, q)]
    return [weight.sum(), *(jnp.sum(weight * x) for x in (*logs, (jnp.sign(p) * jnp.sign(q).conj()).real))]


def is_reading_due(steps: Array, readers: int = 1) -> Array:
    """Whether to read the gradients after this many steps. A reading stays due until a batch measures the constraint.

    Each of the `readers` states costs a backward pass of its own, so the gaps are stretched by √readers.
    """
    growth, longest = READING_GROWTH * readers**0.5, math.ceil(LONGEST_GAP * readers**0.5)
    early = [0]
    while early[-1] * growth < longest:
        early.append(early[-1] + max(math.ceil(early[-1] * growth), 1))
    return jnp.isin(steps, jnp.array(early, steps.dtype)) | (steps > early[-1]) & ((steps - early[-1]) % longest == 0)


class _Passes(NamedTuple):
    """The state of the loop over backward passes: first the loss's, then each state's, and last the step's own."""

    pending: Array
    gradient: PyTree  # That of the loss, until the last pass replaces it.
    results: Any  # Those of the forward pass.
    readings: Reading  # With an entry for each pass.


def _backward_passes(
    states: list[DualState], gradient_of: Callable[[Array], tuple[PyTree, Any]]
) -> tuple[PyTree, Any, list[Reading | None]]:
    """`gradient_of` the loss plus the penalty, and a reading for each state that uses them, `taken` if it was due."""
    reads = [state.method.reads_gradients for state in states]
    weights = jnp.eye(len(states) + 2).at[-1, 0].set(1)  # Its rows pick the loss, each pressure, and loss + penalty.
    if not any(reads):
        return *gradient_of(weights[-1]), [None] * len(states)
    due = jnp.array(reads) & is_reading_due(jnp.stack([state.clock.steps for state in states]), sum(reads))
    not_taken = Reading._make(jnp.zeros(len(weights), dtype) for dtype in (float, float, float, bool))

    def one_pass() -> _Passes:
        return _Passes(not_taken.taken, *gradient_of(weights[-1]), not_taken)

    def next_pass(passes: _Passes) -> _Passes:
        now = jnp.arange(len(weights)) == jnp.argmax(passes.pending)
        gradient, results = gradient_of(weights[now.argmax()])
        readings = select(now, read_gradients(passes.gradient, gradient), passes.readings)
        keeps = now[0] | now[-1]
        gradient = jax.tree.map(lambda g, old: select(keeps, g, old) if is_inexact(g) else g, gradient, passes.gradient)
        return _Passes(passes.pending & ~now, gradient, results, readings)

    def in_branch(passes: _Passes) -> _Passes:
        # Inside a branch, XLA cannot move the forward pass out of the loop, where all its results would be stored.
        return lax.cond(passes.pending[-1], next_pass, lambda p: p._replace(pending=not_taken.taken), passes)

    def all_passes() -> _Passes:
        """One loop, so that the backward pass is compiled once. Its first state has the types of `one_pass`."""
        blank = jax.tree.map(lambda x: x if jnp.result_type(x) == jax.dtypes.float0 else jnp.zeros_like(x), one_pass())
        pending = jnp.hstack([due.any(), due, due.any()])  # Under vmap this runs even when no reading is due.
        return lax.while_loop(lambda passes: passes.pending.any(), in_branch, blank._replace(pending=pending))

    with _checks.loops_in_python_unless_traced(due):
        _, gradient, results, readings = lax.cond(due.any(), all_passes, one_pass)
    return gradient, results, [Reading(*(x[i] for x in readings)) if own else None for i, own in enumerate(reads, 1)]
