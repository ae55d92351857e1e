"""What a dual rule has to provide."""

from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from flax import struct
from jax import Array, nn

from alx import _checks
from alx._arrays import PyTree, mapped


class Feedback(NamedTuple):
    """What a method is told when a window closes. The counts are integers.

    In `update` every array is a scalar. In `update_all`, those about one multiplier have an entry for each.

    Attributes:
        violation: The window's mean violation. With weights, it is scaled by its mean weight over the typical one.
        loss: The window's mean of the finite `loss`es given to `observe`, or 0 if there never was one.
        updates: How many updates this multiplier has had before this one.
        steps: How many observations the state has taken in since that last update.
        bound: The bound, as a hint of scale.
        floor: The least multiplier allowed: 0 for an inequality.
        ceiling: The greatest multiplier allowed.
        equality: Whether the constraint is an equality, as a Python bool.
        observations: The number of observations in the window.
        shared: The memory that all the state's multipliers share.
    """

    violation: Array
    loss: Array
    updates: Array
    steps: Array
    bound: Array
    floor: Array
    ceiling: Array
    equality: bool
    observations: Array
    shared: PyTree

    def clip(self, multiplier: Array) -> Array:
        """The nearest allowed multiplier."""
        return jnp.clip(multiplier, self.floor, self.ceiling)


class Reading(NamedTuple):
    """A comparison of the loss's gradient p with the constraint's gradient q. `read_gradients` makes one.

    Each parameter has the weight √|p·q|, so only those on which both the loss and the constraint depend are counted.
    If there are none, all the figures are 0.

    Attributes:
        ratio: The geometric mean of |p / q|. At a KKT point with no other constraint it is λ.
        opposition: The negative of their alignment: 1 if p and q have opposite signs for every parameter, and −1 if
            they have the same sign.
        slope: The geometric mean of |q|.
        taken: False for a step on which the gradients were not read.
    """

    ratio: Array
    opposition: Array
    slope: Array
    taken: Array


class Samples(NamedTuple):
    """A batch of samples, each of which must hold. The first axis is theirs.

    Attributes:
        violation: For each sample, the violation of each multiplier's constraint.
        share: Each one's weight, with a sum of 1 over the samples. 0 means absent.
        features: Those of the `Measurement`.
        equality: Whether the constraint is an equality, as a Python bool.
    """

    violation: Array
    share: Array
    features: PyTree
    equality: bool


class Method(struct.PyTreeNode, kw_only=True):
    """A dual rule. Subclass it, declare settings as fields, and write `update`.

    A method is written for one scalar constraint. alx maps it over arrays, sides and indexed rows, keeps
    the window, clips the multiplier, and drops an update that is not finite. Numeric fields are saved in
    the state; declare any other with `flax.struct.field(pytree_node=False)`.

    Attributes:
        update_examples: The cadence when `observe` is given none: 1 updates at every observation, 0 never.
        max_multiplier: A cap on |λ|, or None.
        reads_gradients: Whether the class defines `read`. If not, no `Reading` is computed for it.
        needs_features: Whether the class refuses values that come without `features`.

    Example:
        >>> class SignAscent(alx.methods.Method):
        ...     step: float = 0.25
        ...
        ...     def update(self, multiplier, memory, feedback):
        ...         return multiplier + self.step * jnp.sign(feedback.violation), memory
        >>> dual, _ = alx.observe(alx.at_most(1.0, method=SignAscent()), 3.0)
        >>> float(dual.multiplier)
        0.25
    """

    update_examples: int = struct.field(pytree_node=False, default=1)
    max_multiplier: Array | None = None
    reads_gradients: ClassVar[bool] = False
    needs_features: ClassVar[bool] = False

    def init(self, multiplier: Array, equality: bool) -> PyTree:
        """The memory that the method keeps for a constraint that starts at `multiplier`."""
        return None

    def penalty(self, multiplier: Array, memory: PyTree, violation: Array, equality: bool) -> Array:
        """The term to add to the loss. The default, λ·v, has a slope that this batch's noise cannot bias."""
        return multiplier * violation

    def admit(self, violation: Array) -> Array:
        """What is added to the window when `violation` is observed."""
        return violation

    def update(self, multiplier: Array, memory: PyTree, feedback: Feedback) -> tuple[Array, PyTree]:
        """The next multiplier and memory."""
        raise NotImplementedError(f"{type(self).__name__} must define update(multiplier, memory, feedback).")

    def init_shared(self) -> PyTree:
        """The memory that the method keeps once for all the multipliers of a state."""
        return None

    def penalty_all(self, multiplier: Array, memory: PyTree, shared: PyTree, violation: Array, equality: bool) -> Array:
        """`penalty` on whole arrays, for a method whose penalty reads the shared memory."""
        return mapped(lambda lam, own, v: self.penalty(lam, own, v, equality), violation)(multiplier, memory, violation)

    def update_all(
        self, multiplier: Array, memory: PyTree, feedback: Feedback, seen: Array
    ) -> tuple[Array, PyTree, PyTree]:
        """`update` on whole arrays. It also returns the next shared memory. Only the results where `seen` are used."""

        def update(multiplier: Array, memory: PyTree, own: dict[str, Any]) -> tuple[Array, PyTree]:
            return self.update(multiplier, memory, feedback._replace(**own))

        names = "violation", "updates", "steps", "bound", "observations"
        own = {name: getattr(feedback, name) for name in names}
        return *mapped(update, seen)(multiplier, memory, own), feedback.shared

    def weigh(self, shared: PyTree, samples: Samples) -> tuple[Array, PyTree]:
        """How each multiplier is spread over the samples, and the next shared memory. By default, all on the worst."""
        sign = jnp.sign(samples.violation) if samples.equality else 1
        excess = jnp.where(samples.share > 0, sign * samples.violation, -jnp.inf)
        return sign * nn.one_hot(excess.argmax(0), len(excess), dtype=excess.dtype, axis=0), shared

    def read(self, shared: PyTree, reading: Reading) -> PyTree:
        """The next shared memory, given a comparison of the gradients."""
        return shared

    def coefficient(self, memory: PyTree) -> Array:
        """ρ, the coefficient of the penalty's quadratic term."""
        return jnp.zeros(())


def common_settings(update_examples: int, max_multiplier: float | None) -> dict[str, Any]:
    """The checked fields that every method has."""
    cadence = _checks.scalar("update_examples", update_examples)
    if _checks.is_traced(cadence):
        raise TypeError("A method's update_examples was traced. Close over a Python int, or give it to observe.")
    _checks.require(abs(cadence) < jnp.inf, "update_examples", cadence, "finite")
    cap = None if max_multiplier is None else _checks.setting("max_multiplier", max_multiplier, above=0)
    return {"update_examples": int(-(-cadence.item() // 1)), "max_multiplier": cap}
