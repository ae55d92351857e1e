"""Trouble that a report can recognise: one predicate for each kind, and its words.

A predicate takes a `Run`, and says for each element whether it applies.
"""

from collections.abc import Callable, Iterable, Iterator

import jax.numpy as jnp
import numpy as np

from alx.diagnostics import tuning, verdicts
from alx.diagnostics.verdicts import BINDING, UNKNOWN, VIOLATED, Evidence, Numbers, quotient
from alx.multipliers.history import FIFTH, level_rate
from alx.multipliers.state import DualState

PATIENCE = 100  # The observations before a lasting violation is more than a start from outside.
OVERSHOOT = 600  # The same for a start from inside, where λ cannot begin to rise until the bound is crossed.
CRAWL = 10  # A value that needs more than this many runs to reach its bound is not on its way there.
GROWING = 1.05  # λ over its recent mean. A λ that has grown at a steady pace since the start has 1.1.
OPPOSED = 1.5  # λ over the ratio of the gradients. A λ that only balances the loss has 1.


class Run:
    """A dual state in NumPy, with what several predicates need of it. `status` is that of the values given, if any."""

    def __init__(self, name: str, state: DualState, recent: Evidence, status: np.ndarray, tolerance: Numbers) -> None:
        self.name, self.state, self.recent, self.tolerance = name, state, recent, tolerance
        self.history, self.count = h, count = verdicts.history_of(state)
        self.multiplier, self.loss = abs(np.asarray(state.multiplier, float)), abs(float(state.clock.loss))
        self.spread, self.bound_size = np.hypot(h.noise, h.wander), abs(state.bound).reshape(*state.shape, -1).max(-1)
        self.gradient_ratio = tuning.gradient_ratio(state)
        # An element that has since been brought inside, as by finish, needs no word on why it was outside.
        self.violated = (recent.status == VIOLATED) & (status >= UNKNOWN)
        # The excess of each average, and the pace at which it falls, per length of the run.
        values = recent.estimate.value, h.mean, h.level, h.latest
        self.excess, self.mean, self.level, self.latest = (verdicts.outside(state, value) for value in values)
        mean_lag, level_lag = count / (FIFTH + 1), 1 / level_rate(count) - 1
        pace = count * quotient(self.mean - self.level, mean_lag - level_lag)
        # The mean still remembers a fall that has ended, so the latest value must bear it out, noise allowing.
        pace = np.minimum(pace, count * quotient(self.level - self.latest + 2 * h.roughness, level_lag))
        self.runs_to_go = np.divide(self.excess, pace, out=np.full(state.shape, np.inf), where=pace > 0)

    def label(self, index: Iterable[int]) -> str:
        names = self.state.names
        element = np.reshape(names, self.state.shape)[tuple(index)] if names else ", ".join(map(str, index))
        return f"{self.name}[{element}]" if self.state.shape else self.name


def is_unmet(run: Run) -> Numbers:
    """The bound is broken, has been for long, and would not be met in a run of twice the length."""
    may_be_overshoot = run.state.summary.reach > run.state.summary.peak  # It has been further inside than outside.
    is_late = run.count >= (OVERSHOOT if may_be_overshoot else PATIENCE)
    is_late &= run.excess > 2 * tuning.allowance(run.state)  # A value that follows auto's approach is on time.
    return run.violated & (run.mean > 2 * run.history.wander) & is_late & (run.runs_to_go > 1) & ~is_never_updated(run)


def is_capped(run: Run) -> Numbers:
    cap = run.state.method.max_multiplier
    return run.multiplier >= (np.inf if cap is None else cap)


def is_too_weak(run: Run) -> Numbers:
    """The loss would outweigh even a violation as great as the bound. A method that reads gradients knows better."""
    penalty = run.multiplier * np.maximum(run.excess, run.bound_size)
    return (penalty < run.loss) & (not run.state.method.reads_gradients)


def is_approaching(run: Run) -> Numbers:
    """The value is on its way, by more than its noise."""
    return (run.runs_to_go < CRAWL) & (run.mean - run.level > run.history.roughness)


def has_not_moved(run: Run) -> Numbers:
    """But for noise, the value is not a tenth of the way from its worst to the bound. No gradient was seen."""
    return (run.excess + 2 * run.history.roughness > 0.9 * run.state.summary.peak) & (run.gradient_ratio == 0)


def is_held_against_another(run: Run) -> Numbers:
    """The bound holds, but only under a λ that keeps growing, or one that is more than the loss accounts for."""
    price, status = abs(run.history.price), run.recent.status
    is_opposed = bool(not run.state.shape and 0 < OPPOSED * run.gradient_ratio < price)
    return ((status == BINDING) & (run.multiplier > GROWING * price)) | (
        np.isin(status, (BINDING, UNKNOWN)) & is_opposed
    )


def oscillates(run: Run) -> Numbers:
    """The value swings smoothly about its bound, for three cycles or more, and the swing is not dying down."""
    # For a sine of ω radians a step, roughness is 0.9·ω²·spread. For independent noise it is 2·spread.
    frequency = np.sqrt(quotient(run.history.roughness / 0.9, run.spread))
    is_wave = (10 * run.history.roughness < run.spread) & (run.count * frequency > 3 * 2 * np.pi)
    # The spread remembers a swing that has died. A live one shows in the latest value or in its speed.
    is_live = np.hypot(frequency * run.latest, run.history.change) > frequency * run.spread / 2
    is_large = run.spread > np.maximum(10 * run.tolerance, run.state.summary.peak / 5)
    return is_wave & is_live & is_large & (abs(run.mean) < run.spread)


def ratchets(run: Run) -> Numbers:
    """A λ that cannot fall still rises, though the bound is not broken. One at rest is within 1% of its mean."""
    never_falls = np.all(run.state.method.admit(jnp.asarray(np.float32(-1))) >= 0)
    return never_falls & ~run.violated & (run.multiplier > 1.01 * abs(run.history.price)) & (run.count >= OVERSHOOT)


def is_never_updated(run: Run) -> Numbers:
    return np.any(run.count) & (run.state.clock.updates == 0)


Predicate = Callable[[Run], Numbers | bool]

# Why a bound is unmet. The first that applies is given.
CAUSES: dict[Predicate, str] = {
    is_capped: "The multiplier is at its cap: raise max_multiplier, or loosen the bound.",
    is_too_weak: (
        "A multiplier of {multiplier:.3g} is still too small to matter beside a loss of {loss:.2g}. "
        "Start it higher with multiplier_init, give it a greater step, or train for longer."
    ),
    is_approaching: (
        "It is on its way, but at this pace needs {steps_to_go:,.0f} more steps. "
        "Train for longer, raise the learning rate, or start the multiplier higher."
    ),
    has_not_moved: (
        "It has not responded to a multiplier of {multiplier:.3g}. It may have no gradient: check that the penalty is "
        "in the loss, that a hard value has a surrogate, and that the learning rate is not 0. "
        "If the value is as good as it can be, the bound is infeasible.{unless_weak}"
    ),
    is_unmet: (
        "It has levelled off under a multiplier of {multiplier:.3g}, so the bound may be infeasible: "
        "loosen it to what was reached.{unless_weak}"
    ),
}
ONE_CLASS = (
    "every prediction is one class, so the rate says nothing of the model. "
    "Pass logits, not probabilities or log-probabilities; if these are logits, the model is constant."
)
TROUBLES: dict[Predicate, str] = {
    lambda run: verdicts.diverges(run.state): (
        "the violation is growing fast. If that goes on, the run has diverged: lower the learning rate."
    ),
    oscillates: (
        "the value oscillates around the bound. Lower or decay the learning rate; with a method other than "
        "auto, lower its dual step or add a proportional term."
    ),
    ratchets: "the multiplier keeps rising, though no violation shows: relax=False ratchets on noise. Use relax=True.",
    is_never_updated: (
        "observed {steps} times but never updated. Give observe an update_examples that the run reaches, or force=True."
    ),
    lambda run: run.state.skipped > 0: (
        "skipped {skipped} observations that were not finite or had an index out of range. "
        "If the run has diverged, lower the learning rate. If a batch lacks a group, give it a weight of 0."
    ),
    lambda run: verdicts.predicts_one_class(run.state): ONE_CLASS,
}


def dual_findings(runs: list[Run]) -> Iterator[str]:
    conflicting = _conflicting(runs)
    if any(map(np.any, conflicting)):
        members = [(run, i) for run, mask in zip(runs, conflicting, strict=True) for i in np.argwhere(mask)]
        labels = [run.label(i) for run, i in members[:8]] + [f"{len(members) - 8:,} more"] * (len(members) > 8)
        yield (
            f"{' and '.join(labels)} conflict, if the penalty is in the loss: their multipliers push, and the values "
            "no longer improve. Loosen one of them. alx.finish can say what each reaches while the others hold."
        )
    for run, explained in zip(runs, conflicting, strict=True):
        if np.any(unmet := is_unmet(run) & ~explained):
            index = verdicts.worst_of(run.state, run.recent.estimate, unmet)
            cause = next(text for applies, text in CAUSES.items() if np.asarray(applies(run))[index])
            words = "stays outside its bound, at {value:.4g}. " + cause + tuning.advice(run.state)
            yield f"{run.label(index)}: " + _filled(words, run, index)
        yield from (f"{run.name}: {text}" for text in tuning.findings(run.state, run.violated, run.tolerance))
        for applies, text in TROUBLES.items():
            if np.any(where := applies(run)):
                yield f"{run.name}: " + _filled(text, run, verdicts.worst_of(run.state, run.recent.estimate, where))


def _conflicting(runs: list[Run]) -> list[Numbers]:
    """For each state, its elements that are in a conflict.

    When bounds cannot be met together, the multipliers of just those bounds push against each other. So a conflict is
    two or more elements, of which one is stuck outside and the others are stuck too or are held against it.
    """
    stuck = [is_unmet(run) & ~is_capped(run) & ~is_too_weak(run) & ~is_approaching(run) for run in runs]
    # A violation that has shrunk a hundredfold may only have met the limit of the optimizer's precision.
    stuck = [mask & (run.excess > run.state.summary.peak / 100) for run, mask in zip(runs, stuck, strict=True)]
    # A value that has never changed at all, beside others that have, is cut off from the model.
    moved = [mask & (run.spread > 0) for run, mask in zip(runs, stuck, strict=True)]
    stuck = moved if any(map(np.any, moved)) else stuck
    members = [mask | is_held_against_another(run) for run, mask in zip(runs, stuck, strict=True)]
    is_conflict = any(map(np.any, stuck)) and sum(map(np.sum, members)) > 1
    return [mask & is_conflict for mask in members]


def _filled(text: str, run: Run, index: tuple[int, ...]) -> str:
    unless_weak = " Or the multiplier is still too small: give observe the loss, and the report can tell."
    return text.format(
        value=run.recent.estimate.value[index],
        multiplier=run.multiplier[index],
        steps_to_go=run.runs_to_go[index] * int(run.state.clock.steps),
        loss=run.loss,
        steps=run.state.clock.steps,
        skipped=run.state.skipped,
        unless_weak="" if run.loss else unless_weak,
    )


def skipped_steps(skipped: Numbers) -> Iterator[str]:
    if count := np.max(skipped):
        yield (
            f"skipped {count} steps on which the constraint or a gradient was not finite. "
            "Look for NaNs there, as from sqrt, log or a norm at 0."
        )
