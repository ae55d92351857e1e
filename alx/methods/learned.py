"""Multipliers from a network: λ(x) is a size, which an ordinary rule sets, times a shape, which is learned."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from alx import _checks
from alx._arrays import PyTree, ratio
from alx.methods.auto import auto
from alx.methods.protocol import Feedback, Method, Reading, Samples

LEARNING_RATE = 1e-3  # For Adam. The network's targets are near 1, whatever the units of the problem.
UNIFORM_SHARE = 0.1  # Added to the network's weights, spread evenly, so that every sample keeps some weight.
TEMPERATURE_ITERATIONS = 5  # They sharpen the peak at a single binding point about sixteenfold.
RESIDUAL_SHARE = 0.5  # The RMS of an equality's proportional term, beside the network's 1. From 1 up, λ diverges.


class Learner(NamedTuple):
    """What `network` keeps once for a whole state.

    Attributes:
        params: The network's parameters.
        opt_state: Their optimizer's state.
        size: The shared memory of the rule for the size.
    """

    params: PyTree
    opt_state: optax.OptState
    size: PyTree


def inequality_shape(output: Array, violation: Array, share: Array) -> tuple[Array, Array]:
    """Weights ∝ exp(output + v / σ), and the gradient of their cross-entropy with softmax(output).

    This is an exponentiated-gradient step on the network's weights. The temperature σ is the mean |v| under the new
    weights, found by fixed-point iteration. Where a whole region binds, σ settles at the noise of v, so the network
    sets the weights. Where single points bind, which a network cannot resolve, each iteration halves σ, so v sets them.
    """
    present = share > 0
    own = jax.nn.softmax(output + jnp.log(jnp.where(present, share, 1)), 0, where=present)
    logits = jnp.log(jnp.where(present, own + UNIFORM_SHARE * share, 1))
    rounding = jnp.finfo(violation.dtype).eps * abs(violation).max(0, keepdims=True)
    weights = own
    for _ in range(TEMPERATURE_ITERATIONS):
        sigma = jnp.sum(weights * abs(violation), 0, keepdims=True) + rounding
        weights = jax.nn.softmax(logits + ratio(violation, sigma), 0, where=present)
    return weights, own - weights


def equality_shape(output: Array, violation: Array, share: Array) -> tuple[Array, Array]:
    """Weights ∝ output + RESIDUAL_SHARE·v, and the gradient of the output's squared distance from them.

    This is the augmented Lagrangian's update λ + ρ·v, with both terms and their sum scaled to an RMS of 1.
    """

    def normalized(x: Array) -> Array:
        x = ratio(x, jnp.max(abs(x), 0, keepdims=True, where=share > 0, initial=0))  # Squares would overflow.
        return ratio(x, jnp.sqrt(jnp.sum(share * x**2, 0, keepdims=True)))

    target = normalized(normalized(output) + RESIDUAL_SHARE * normalized(violation))
    return share * target, share * (output - target)


class Network(Method):
    """The samples' weights carry an equality's sign, so `size` treats each constraint as an inequality."""

    size: Method
    first_params: PyTree
    apply: Callable[[PyTree, PyTree], Array] = struct.field(pytree_node=False)
    optimizer: optax.GradientTransformation = struct.field(pytree_node=False)
    needs_features: ClassVar[bool] = True

    def init_shared(self) -> Learner:
        return Learner(self.first_params, self.optimizer.init(self.first_params), self.size.init_shared())

    def weigh(self, shared: Learner, samples: Samples) -> tuple[Array, Learner]:
        output, vjp = jax.vjp(lambda params: self._output(params, samples), shared.params)
        shape = equality_shape if samples.equality else inequality_shape
        weights, error = shape(output, samples.violation, samples.share)
        with jax.numpy_dtype_promotion("standard"):  # Optax mixes its integer count with floats.
            updates, opt_state = self.optimizer.update(*vjp(error), shared.opt_state, shared.params)
        return weights, Learner(optax.apply_updates(shared.params, updates), opt_state, shared.size)

    def _output(self, params: PyTree, samples: Samples) -> Array:
        output = _checks.floats("What the network returns", self.apply(params, samples.features))
        shape = samples.violation.shape
        if output.shape not in (shape, (*shape, 1)):
            raise ValueError(
                f"The network returns shape {output.shape}, but must return {shape}: a number for each sample and "
                "element, and under between for each side."
            )
        return output.reshape(shape)

    def init(self, multiplier: Array, equality: bool) -> PyTree:
        return self.size.init(multiplier, False)

    def penalty_all(
        self, multiplier: Array, memory: PyTree, shared: Learner, violation: Array, equality: bool
    ) -> Array:
        return self.size.penalty_all(multiplier, memory, shared.size, violation, False)

    def admit(self, violation: Array) -> Array:
        return self.size.admit(violation)

    def update_all(
        self, multiplier: Array, memory: PyTree, feedback: Feedback, seen: Array
    ) -> tuple[Array, PyTree, Learner]:
        of_size = feedback._replace(equality=False, floor=jnp.zeros_like(feedback.floor), shared=feedback.shared.size)
        multiplier, memory, size = self.size.update_all(multiplier, memory, of_size, seen)
        return of_size.clip(multiplier), memory, feedback.shared._replace(size=size)

    @property
    def reads_gradients(self) -> bool:  # type: ignore[override]
        return self.size.reads_gradients

    def read(self, shared: Learner, reading: Reading) -> Learner:
        return shared._replace(size=self.size.read(shared.size, reading))

    def coefficient(self, memory: PyTree) -> Array:
        return self.size.coefficient(memory)


_ADAM = optax.adam(LEARNING_RATE)  # One object, so that states built by the same call have the same structure.


def network(
    apply: Callable[[PyTree, Any], Array],
    params: PyTree,
    *,
    optimizer: optax.GradientTransformation | None = None,
    size: Method | None = None,
) -> Method:
    """λ as a function of each sample's features, for a constraint on samples that are never seen twice.

    Give the values as `Measurement(values, features=...)`. The network learns how λ is spread over the samples, and
    an ordinary rule sets its size, which is the state's `multiplier`. So no setting depends on the units of the loss
    or of the constraint. The network takes a step at every observation; the cadence is that of the size.

    Args:
        apply: `apply(params, features)` returns a number for each value, as a Flax module's `apply` may. Under
            `between` it returns two, on a trailing axis.
        params: Its initial parameters. The current ones are `state.shared_memory.params`.
        optimizer: What trains them. By default Adam, at 0.001.
        size: The rule for the size, with its cadence and its cap. By default `auto`.

    References:
        Narasimhan et al., 2020. Approximate heavily-constrained learning with Lagrange multiplier models.

        Park and Van Hentenryck, 2023. Self-supervised primal-dual learning for constrained optimization.

    Example:
        >>> method = alx.methods.network(lambda slope, x: slope * x, 0.0)
        >>> dual, x = alx.at_most(1.0, method=method), jnp.linspace(-1, 1, 8)
        >>> _, violation = alx.penalty(dual, alx.Measurement(2 * x, features=x))
        >>> dual, _ = alx.observe(dual, violation)
        >>> print(f"{dual.shared_memory.params:.3f}")  # λ has shifted towards the samples that are outside.
        0.001
    """
    size = auto() if size is None else size
    if not callable(apply):
        raise TypeError(f"apply must be a function of (params, features), such as module.apply, but got {apply!r}.")
    if not isinstance(size, Method) or size.needs_features:
        raise TypeError(f"size must be a rule for one multiplier, such as alx.methods.auto(), but got {size!r}.")
    if not isinstance(optimizer, optax.GradientTransformation | None):
        raise TypeError(f"optimizer must be an Optax optimizer, such as optax.adam(1e-3), but got {optimizer!r}.")
    params = jax.tree.map(lambda leaf: _checks.floats("Each leaf of params", leaf), params)
    common: dict[str, Any] = {"update_examples": size.update_examples, "max_multiplier": size.max_multiplier}
    return Network(size, params, apply, _ADAM if optimizer is None else optimizer, **common)
