"""Reading the loss's gradient apart from the constraints'."""

import contextlib
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from alx import _checks
from alx._numerics import ratio
from alx._trees import PyTree, is_inexact, map_alike, select
from alx.methods.protocol import Reading
from alx.multipliers.state import DualState, rule_of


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
    weight, log_p, log_q, agreement = jnp.sum(jnp.array(sums, float).reshape(-1, 4), 0)
    sizes = (jnp.where(weight == 0, 0, jnp.exp(ratio(logs, weight))) for logs in (log_p - log_q, log_q))
    return Reading(next(sizes), -ratio(agreement, weight), next(sizes), jnp.array(True))


def _weighted_sums(p: Array, q: Array) -> list[Array]:
    p, q = (jnp.asarray(x, complex if jnp.iscomplexobj(x) else float) for x in (p, q))
    weight = jnp.sqrt(abs(p)) * jnp.sqrt(abs(q))
    logs = [jnp.log(jnp.where(weight == 0, 1, abs(x))) for x in (p, q)]
    return [weight.sum(), *(jnp.sum(weight * x) for x in (*logs, (jnp.sign(p) * jnp.sign(q).conj()).real))]


class Turn(NamedTuple):
    """The loop over the gradients that are due. The loss comes first, and then each state."""

    pending: Array
    loss_gradient: PyTree
    readings: Reading


def readings_when_due(states: list[DualState], gradient_of: Callable[[Array], PyTree]) -> list[Reading | None]:
    """A reading for each state whose method uses them. Those not due cost nothing, and are not `taken`.

    `gradient_of(mix)` is the gradient of mix · (loss, each state's pressure).
    """
    readers = [i for i, state in enumerate(states) if rule_of(state).reads_gradients]
    if not readers:
        return [None] * len(states)
    wants = map_alike(functools.partial(_wants_reading, states=len(readers)), [(states[i],) for i in readers])
    due = jnp.array([False, *(dict(zip(readers, wants, strict=True)).get(i, False) for i in range(len(states)))])
    slots = jnp.arange(len(due))

    def take(turn: Turn) -> Turn:  # One backward pass serves every turn, so it is compiled once.
        now = slots == jnp.argmax(turn.pending)
        gradient = _inexact_leaves(gradient_of(now.astype(float)))
        loss_gradient = select(now[0], gradient, turn.loss_gradient)
        return Turn(
            turn.pending & ~now, loss_gradient, select(now, read_gradients(loss_gradient, gradient), turn.readings)
        )

    def take_all() -> Reading:
        def in_branch(turn: Turn) -> Turn:  # XLA would else hoist the forward pass, and keep all that it computes.
            return lax.cond(turn.pending[1:].any(), take, lambda turn: turn._replace(pending=none.taken), turn)

        start = Turn(due | (slots == 0) & due.any(), zeros(), none)
        return lax.while_loop(lambda turn: turn.pending.any(), in_branch, start).readings

    def zeros() -> list[Array]:
        """Typed as a gradient is, in its sharding and in what it varies over. XLA drops the pass itself."""
        return [jnp.zeros_like(leaf) for leaf in _inexact_leaves(gradient_of(jnp.zeros(len(due))))]

    none = Reading._make(jnp.zeros(len(due), dtype) for dtype in (float, float, float, bool))
    # Outside jit the loop runs in Python. It would be compiled anew at every call.
    with contextlib.nullcontext() if _checks.is_traced(due) else jax.disable_jit():
        readings = lax.cond(due.any(), take_all, lambda: none)
    return [jax.tree.map(lambda x, i=i: x[i + 1], readings) if i in readers else None for i in range(len(states))]


@functools.partial(jax.jit, static_argnames="states")
def _wants_reading(state: DualState, states: int) -> Array:
    return state.method.wants_reading(state.shared_memory, states)


def _inexact_leaves(tree: PyTree) -> list[Array]:
    return [jnp.asarray(leaf) for leaf in jax.tree.leaves(tree) if is_inexact(leaf)]
