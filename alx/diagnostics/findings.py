"""Trouble that a report can recognise: one predicate for each kind, and its words.

A predicate takes a `Run`, and says for each element whether it applies.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from alx.diagnostics.estimates import Estimate, outside, quotient, readings_of
from alx.diagnostics.verdicts import label_of, runs_away, worst_of
from alx.multipliers.history import FIFTH, FORTIETH, History, Summary
from alx.multipliers.state import DualState

PATIENCE = 100  # Observations before a lasting violation is more than a start from outside.
OVERSHOOT = 600  # Likewise for a start from inside, where λ cannot begin until the bound is crossed.
MEAN_LAG, LEVEL_LAG = 1 / (FIFTH + 1), 1 / (FORTIETH + 1)  # The shares of the run by which the two trail it.
CRAWL = 10  # A value that needs more than this many runs to reach its bound is not on its way there.
DROWNING = 100  # Penalty over loss. At the optimum they are of one size.
SPIKE = 30  # λ over its settled level. A transit to a new level overshoots by a few times.
ONE_CLASS_STEPS = 30  # In so many batches of 32, a class of 1% goes unpredicted once in 15,000 runs.


class Run(NamedTuple):
    """A dual state in NumPy, with what several predicates need of it."""

    state: DualState
    history: History
    summary: Summary
    count: Any
    multiplier: Any  # |λ|.
    tolerance: Any
    value: Any
    violated: Any

    def excess(self, value: Any) -> Any:
        return outside(self.state, value)

    @property
    def runs_to_go(self) -> Any:
        """How many more runs of this length the value needs to reach its bound, at its recent pace."""
        mean, level, latest = map(self.excess, (self.history.mean, self.history.level, self.history.latest))
        # The mean still remembers a fall that has ended, so the latest reading must bear it out, noise allowing.
        pace = np.minimum((mean - level) / (MEAN_LAG - LEVEL_LAG), (level - latest + self.noise) / LEVEL_LAG)
        return np.divide(self.excess(self.value), pace, out=np.full(pace.shape, np.inf), where=pace > 0)

    @property
    def noise(self) -> Any:
        """How far one reading may stray: four standard deviations, if they are Gaussian."""
        return 2 * self.history.roughness

    @property
    def bound_size(self) -> Any:
        return abs(np.asarray(self.state.bound)).reshape(*self.state.shape, -1).max(-1)

    def penalty(self, least_excess: Any) -> Any:
        return self.multiplier * np.maximum(self.excess(self.value), least_excess)

    @property
    def best(self) -> Any:
        return np.where(self.excess(self.history.best) < self.excess(self.value), self.history.best, self.value)


def is_unmet(run: Run) -> Any:
    """The bound is broken, has been for long, and would not be met in a run of twice the length."""
    lasting = run.excess(run.history.mean) > 2 * run.history.wander
    may_be_overshoot = was_met(run) & (run.excess(run.value) < np.maximum(run.bound_size, -run.excess(run.best)))
    is_late = run.count >= np.where(may_be_overshoot, OVERSHOOT, PATIENCE)
    return run.violated & lasting & is_late & (run.runs_to_go > 1) & ~is_never_updated(run)


def is_capped(run: Run) -> Any:
    cap = run.state.method.max_multiplier
    return run.multiplier >= (np.inf if cap is None else np.asarray(cap))


def is_too_weak(run: Run) -> Any:
    """The loss would outweigh even a violation as great as the bound. A method that has read gradients knows better."""
    has_read_gradients = run.state.method.reads_gradients and not ran_on_values_alone(run)
    return (run.penalty(run.bound_size) < run.summary.usual_loss) & (not has_read_gradients)


def is_approaching(run: Run) -> Any:
    """The value is on its way, by more than its noise."""
    fall = run.excess(run.history.mean) - run.excess(run.history.level)
    return (run.runs_to_go < CRAWL) & (fall > run.history.roughness)


def has_not_moved(run: Run) -> Any:
    """But for noise, the value is not a tenth of the way from its worst to the bound."""
    return run.excess(run.value) + run.noise > 0.9 * run.summary.peak


def was_met(run: Run) -> Any:
    return run.excess(run.best) <= run.tolerance


def ran_on_values_alone(run: Run) -> Any:
    return getattr(run.state.method, "lacks_readings", lambda _: False)(run.state.shared_memory)


def has_levelled_off(run: Run) -> Any:
    return np.True_


def is_diverging(run: Run) -> Any:
    return runs_away(run.state, run.history, run.count)


def oscillates(run: Run) -> Any:
    """The value swings smoothly about its bound, for three cycles or more, and the swing is not dying down."""
    spread = run.history.spread
    # For a sine of ω radians a step, roughness is 0.9·ω²·spread. For independent noise it is 2·spread.
    frequency = np.sqrt(quotient(run.history.roughness / 0.9, spread))
    is_wave = (10 * run.history.roughness < spread) & (run.count * frequency > 3 * 2 * np.pi)
    # The spread remembers a swing that has died. A live one shows in the latest value or in its speed.
    is_live = np.hypot(frequency * run.excess(run.history.latest), run.history.change) > frequency * spread / 2
    lasts = is_live & (spread > np.maximum(10 * run.tolerance, run.summary.peak / 5))
    return is_wave & lasts & (abs(run.excess(run.history.mean)) < spread)


def drowns_the_loss(run: Run) -> Any:
    """The penalty dwarfs any loss seen, and acts on the model."""
    loss = run.summary.greatest_loss
    return (run.penalty(run.tolerance) > DROWNING * loss) & (loss > 0) & ~(is_unmet(run) & has_not_moved(run))


def has_spiked(run: Run) -> Any:
    """λ was once far above any level that it has settled at, far above what it is now, and enough to matter."""
    usual = max(run.summary.plateau, run.multiplier.max())
    spike, size = run.summary.greatest_multiplier, np.maximum(run.bound_size, run.history.spread).max()
    return (run.summary.plateau > 0) & (spike > SPIKE * usual) & (spike * size > run.summary.greatest_loss)


def ratchets(run: Run) -> Any:
    """A λ that cannot fall still rises, though the bound is not broken. One at rest is within 1% of its price."""
    never_falls = np.all(run.state.method.admit(-jnp.ones(())) >= 0)
    return never_falls & ~run.violated & (run.multiplier > 1.01 * abs(run.history.price)) & (run.count >= OVERSHOOT)


def is_never_updated(run: Run) -> Any:
    return np.any(run.count) & (np.asarray(run.state.clock.updates) == 0)


def has_skipped(run: Run) -> Any:
    return np.asarray(run.state.skipped) > 0


def predicts_one_class(run: Run) -> Any:
    return run.summary.one_class >= np.clip(run.state.clock.steps, 1, ONE_CLASS_STEPS)


Predicate = Callable[[Run], Any]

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
    was_met: "So it can be met, but the multiplier has not brought it back. Train for longer, or start that higher.",
    ran_on_values_alone: (
        "It has levelled off: either a multiplier of {multiplier:.3g} is too small, or the bound is infeasible."
    ),
    has_levelled_off: (
        "It has levelled off under a multiplier of {multiplier:.3g}, so the bound may be infeasible: "
        "loosen it to what was reached.{unless_weak}"
    ),
}
CURE = " On values alone, auto cannot see how great a multiplier is needed: train with alx.value_and_grad."
ONE_CLASS = (
    "every prediction is one class, so the rate says nothing of the model. "
    "Pass logits, not probabilities or log-probabilities; if these are logits, the model is constant."
)
TROUBLES: dict[Predicate, str] = {
    is_diverging: "the violation is growing fast. If that goes on, the run has diverged: lower the learning rate.",
    oscillates: (
        "the value oscillates around the bound. Lower or decay the learning rate; with a method other than "
        "auto, lower its dual step or add a proportional term."
    ),
    drowns_the_loss: (
        "a multiplier of {multiplier:.3g} drowns a loss of {greatest_loss:.2g} at most, so the loss is no longer being "
        "minimised. A bound that can barely be met, such as 0 on a norm, has no finite multiplier: "
        "loosen it, or set max_multiplier."
    ),
    has_spiked: (
        "the multiplier spiked to {spike:.3g} from about {plateau:.3g} and fell back, which can throw the model "
        "far inside the bound. Look for outliers in the value; use greater batches, or set max_multiplier."
    ),
    ratchets: "the multiplier keeps rising, though no violation shows: relax=False ratchets on noise. Use relax=True.",
    is_never_updated: (
        "observed {steps} times but never updated. Give observe an update_examples that the run reaches, or force=True."
    ),
    has_skipped: (
        "skipped {skipped} observations that were not finite or had an index out of range. "
        "If the run has diverged, lower the learning rate. If a batch lacks a group, give it a weight of 0."
    ),
    predicts_one_class: ONE_CLASS,
}


def dual_findings(state: DualState, estimate: Estimate, violated: Any, tolerance: Any) -> Iterator[str]:
    history, count = readings_of(state)
    summary = jax.tree.map(lambda field: np.asarray(field, float), state.summary)
    run = Run(
        state, history, summary, count, abs(np.asarray(state.multiplier, float)), tolerance, estimate.value, violated
    )
    if np.any(unmet := is_unmet(run)):
        index = worst_of(state, estimate, unmet)
        cause = next(text for applies, text in CAUSES.items() if np.broadcast_to(applies(run), state.shape)[index])
        which = f"{label_of(state.names, state.shape, index) or list(index)} " if state.shape else ""
        best = "stays outside its bound; the best value seen is {best:.4g}. "
        yield which + (best + cause).format(**_figures(run, index)) + (CURE if ran_on_values_alone(run) else "")
    for applies, text in TROUBLES.items():
        if np.any(where := applies(run)):
            yield text.format(**_figures(run, worst_of(state, estimate, where)))


def _figures(run: Run, index: tuple[int, ...]) -> dict[str, Any]:
    """What the words may quote, of one element."""
    unless_weak = " Or the multiplier is still too small: give observe the loss, and the report can tell."
    return {
        "best": run.best[index],
        "multiplier": run.multiplier[index],
        "steps_to_go": run.runs_to_go[index] * int(run.state.clock.steps),
        "loss": run.summary.usual_loss,
        "greatest_loss": run.summary.greatest_loss,
        "spike": run.summary.greatest_multiplier,
        "plateau": run.summary.plateau,
        "steps": int(run.state.clock.steps),
        "skipped": int(run.state.skipped),
        "unless_weak": "" if run.summary.greatest_loss else unless_weak,
    }


def skipped_steps(skipped: Any) -> Iterator[str]:
    if count := np.max(skipped):
        yield (
            f"skipped {count} steps on which the constraint or a gradient was not finite. "
            "Look for NaNs there, as from sqrt, log or a norm at 0."
        )
