"""Optimizers that would give a wrong result under `projected`, known by their states."""

from typing import Any

import optax
from optax import contrib

from alx._trees import nodes
from alx._wrappers import LINE_SEARCHES, AddsGradient, refuse

ALWAYS: dict[Any, str] = {
    LINE_SEARCHES: (
        "has a line search, which would leave the constraints as it searches. "
        "Use a first-order optimizer with a learning rate, such as optax.adam."
    ),
    contrib.ScheduleFreeState: (
        "is schedule-free: the weights that it evaluates are an average, which is not on the constraints. "
        "Use an optimizer with a decaying schedule, or train with a multiplier and end with alx.project."
    ),
    optax.LookaheadState: (
        "is a lookahead, whose slow weights would not be on the constraints. "
        "Use its fast optimizer alone, or train with a multiplier and end with alx.project."
    ),
    AddsGradient: (
        "holds alx.constrained, whose gradient would miss the projection. "
        "Put it outside: alx.constrained(alx.projected(optimizer, ...), ...)."
    ),
}
SAM = (
    "is SAM, whose gradient from the perturbed point would miss the projection. "
    "Put it outside: optax.contrib.sam(alx.projected(optimizer, ...), adv_optimizer, opaque_mode=True)."
)
WITH_INEQUALITIES: dict[Any, str] = {
    contrib.SAMState: SAM,
    contrib.DAdaptAdamWState: (
        "is D-Adaptation, whose learning rate grows without bound when a boundary stops its steps. "
        "Use optax.contrib.prodigy, which measures the distance really travelled."
    ),
}


def check_optimizer(state: optax.OptState, has_inequalities: bool) -> None:
    refuse(state, ALWAYS | WITH_INEQUALITIES if has_inequalities else ALWAYS, "projected")
    if any(sam.cache is None for _, sam in nodes(state, contrib.SAMState)):  # Opaque: it takes its own gradients.
        raise ValueError(f"optimizer {SAM}")
