"""Trouble that a report can recognise in a state, and the words for it. Each finding names the change to try."""

from collections.abc import Iterable, Iterator

import numpy as np

from alx.diagnostics import verdicts
from alx.diagnostics.verdicts import BINDING, UNKNOWN, VIOLATED, Evidence, Numbers, Verdict, quotient
from alx.methods.auto import Auto, ceiling, reference
from alx.methods.learned import Network
from alx.multipliers.history import FIFTH, level_rate
from alx.multipliers.state import DualState
from alx.projection.transformations import ProjectionState

PATIENCE = 100  # The observations before a lasting violation is more than a start from outside.
OVERSHOOT = 600  # The same for a start from inside, where λ cannot begin to rise until the bound is crossed.
CRAWL = 10  # A value that needs more than this many runs to reach its bound is not on its way there.
GROWING = 1.05  # λ over its recent mean. A λ that has grown at a steady pace since the start has 1.1.
OPPOSED = 1.5  # λ over the ratio of the gradients. A λ that only balances the loss has 1.
ONE_CLASS = (
    "every prediction is one class, so the rate says nothing of the model. "
    "Pass logits, not probabilities or log-probabilities; if these are logits, the model is constant."
)

AT_CEILING = 0.8  # The share of its ceiling from which λ counts as held there. The ceiling moves with each reading.


class Run:
    """What a state's history shows of each element. `status` is by the values given to the report, if there are any."""

    def __init__(self, name: str, state: DualState, recent: Evidence, status: np.ndarray, tolerance: Numbers) -> None:
        self.name, self.state, self.recent, self.tolerance = name, state, recent, tolerance
        self.history, count = verdicts.history_of(state)
        self.multiplier, self.loss = abs(np.asarray(state.multiplier, float)), abs(float(state.clock.loss))
        self.excess = verdicts.outside(state, recent.estimate.value)
        # An element that has since been brought inside, as by finish, needs no word on why it was outside.
        self.is_violated = (recent.status == VIOLATED) & (status >= UNKNOWN)

        method, self.shared = state.method, state.shared_memory
        if isinstance(method, Network):
            method, self.shared = method.size, self.shared.size
        # Under L-BFGS another rule takes the place of `auto`, which is then never updated.
        self.auto = method if isinstance(method, Auto) and self.shared.updates > 0 else None
        # The size of the loss's gradient over that of the constraint's, or 0 if no gradient has been read.
        self.gradient_ratio = float(quotient(self.shared.gradient_scale, self.shared.unit)) if self.auto else 0.0
        # How far outside its bound `auto` still holds each element. It is 0 once the approach is over.
        allowed = reference(state.memory, self.shared) if self.auto else np.zeros(state.shape)
        self.allowance = abs(np.asarray(allowed)).reshape(*state.shape, -1).max(-1)

        # The pace at which the excess falls, per length of the run, from the lags of its averages.
        h = self.history
        mean, level, latest = (verdicts.outside(state, value) for value in (h.mean, h.level, h.latest))
        mean_lag, level_lag = count / (FIFTH + 1), 1 / level_rate(count) - 1
        pace = count * quotient(mean - level, mean_lag - level_lag)
        # The mean still remembers a fall that has ended, so the latest value must bear it out, noise allowing.
        pace = np.minimum(pace, count * quotient(level - latest + 2 * h.roughness, level_lag))
        self.runs_to_go = np.divide(self.excess, pace, out=np.full(state.shape, np.inf), where=pace > 0)
        self.is_approaching = (self.runs_to_go < CRAWL) & (mean - level > h.roughness)

        # A bound is unmet if it is broken, has been for long, and would not be met in a run of twice the length.
        may_be_overshoot = state.summary.reach > state.summary.peak  # It has been further inside than outside.
        is_late = (count >= (OVERSHOOT if may_be_overshoot else PATIENCE)) & (state.clock.updates > 0)
        is_late &= self.excess > 2 * self.allowance  # A value that follows auto's approach is on time.
        self.is_unmet = self.is_violated & (mean > 2 * h.wander) & is_late & (self.runs_to_go > 1)

        cap = state.method.max_multiplier
        self.is_capped = self.multiplier >= (np.inf if cap is None else cap)
        # The loss would outweigh even a violation as great as the bound. A method that reads gradients knows better.
        size = np.maximum(self.excess, abs(state.bound).reshape(*state.shape, -1).max(-1))
        self.is_too_weak = (self.multiplier * size < self.loss) & (not state.method.reads_gradients)

    def label(self, index: Iterable[int]) -> str:
        names = self.state.names
        element = np.reshape(names, self.state.shape)[tuple(index)] if names else ", ".join(map(str, index))
        return f"{self.name}[{element}]" if self.state.shape else self.name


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
        if np.any(unmet := run.is_unmet & ~explained):
            index = verdicts.worst_of(run.state, run.recent.estimate, unmet)
            value, cause = run.recent.estimate.value[index], _cause(run, index) + _advice(run)
            yield f"{run.label(index)}: stays outside its bound, at {value:.4g}. {cause}"
        yield from (f"{run.name}: {text}" for text in (*_still_tightening(run), *_troubles(run.state)))


def _cause(run: Run, index: tuple[int, ...]) -> str:
    """The likeliest reason why an element is unmet."""
    multiplier = f"{run.multiplier[index]:.3g}"
    if run.is_capped[index]:
        return "The multiplier is at its cap: raise max_multiplier, or loosen the bound."
    if run.is_too_weak[index]:
        return (
            f"A multiplier of {multiplier} is still too small to matter beside a loss of {run.loss:.2g}. "
            "Start it higher with multiplier_init, give it a greater step, or train for longer."
        )
    if run.is_approaching[index]:
        return (
            f"It is on its way, but at this pace needs {run.runs_to_go[index] * int(run.state.clock.steps):,.0f} more "
            "steps. Train for longer, raise the learning rate, or start the multiplier higher."
        )
    unless = "" if run.loss else " Or the multiplier is still too small. Give observe the loss to find out."
    is_near_its_worst = run.excess[index] + 2 * run.history.roughness[index] > 0.9 * run.state.summary.peak
    if is_near_its_worst and run.gradient_ratio == 0:
        return (
            f"It has not responded to a multiplier of {multiplier}. It may have no gradient: check that the penalty is "
            "in the loss, that a hard value has a surrogate, and that the learning rate is not 0. "
            f"If the value is as good as it can be, the bound is infeasible.{unless}"
        )
    return (
        f"It has levelled off under a multiplier of {multiplier}, so the bound may be infeasible: "
        f"loosen it to what was reached.{unless}"
    )


def _troubles(state: DualState) -> Iterator[str]:
    if verdicts.diverges(state).any():
        yield "the violation is growing fast. If that goes on, the run has diverged: lower the learning rate."
    if state.clock.steps and not state.clock.updates:
        yield (
            f"observed {state.clock.steps} times but never updated. "
            "Give observe an update_examples that the run reaches, or force=True."
        )
    if state.skipped:
        yield (
            f"skipped {state.skipped} observations that were not finite or had an index out of range. "
            "If the run has diverged, lower the learning rate. If a batch lacks a group, give it a weight of 0."
        )
    if verdicts.predicts_one_class(state):
        yield ONE_CLASS


def _conflicting(runs: list[Run]) -> list[Numbers]:
    """For each state, its elements that are in a conflict.

    When bounds cannot be met together, the multipliers of just those bounds push against each other. So a conflict is
    two or more elements, of which one is stuck outside and the others are stuck too or are held against it.
    """
    stuck = [run.is_unmet & ~run.is_capped & ~run.is_too_weak & ~run.is_approaching for run in runs]
    # A violation that has shrunk a hundredfold may only have met the limit of the optimizer's precision.
    stuck = [mask & (run.excess > run.state.summary.peak / 100) for run, mask in zip(runs, stuck, strict=True)]
    # A value that has never changed at all, beside others that have, is cut off from the model.
    moved = [mask & (run.history.noise > 0) for run, mask in zip(runs, stuck, strict=True)]
    stuck = moved if any(map(np.any, moved)) else stuck
    members = [mask | _is_held_against_another(run) for run, mask in zip(runs, stuck, strict=True)]
    is_conflict = any(map(np.any, stuck)) and sum(map(np.sum, members)) > 1
    return [mask & is_conflict for mask in members]


def _is_held_against_another(run: Run) -> Numbers:
    """The bound holds, but only under a λ that keeps growing, or one that is more than the loss accounts for."""
    price, status = abs(run.history.price), run.recent.status
    is_growing = (status == BINDING) & (run.multiplier > GROWING * price)
    is_opposed = bool(not run.state.shape and 0 < OPPOSED * run.gradient_ratio < price)
    return is_growing | (np.isin(status, (BINDING, UNKNOWN)) & is_opposed)


def skipped_steps(skipped: Numbers) -> Iterator[str]:
    if count := np.max(skipped):
        yield (
            f"skipped {count} steps on which the constraint or a gradient was not finite. "
            "Look for NaNs there, as from sqrt, log or a norm at 0."
        )


def projection_findings(state: ProjectionState, rows: dict[str, Verdict]) -> Iterator[str]:
    yield from skipped_steps(state.skipped)
    if count := int(state.unconverged):
        yield f"the solve did not converge on {count} steps. Raise max_iterations, or drop near-duplicate constraints."
    if any(verdict.status == "violated" for verdict in rows.values()) and (count := int(state.unmet)) >= 5:
        remedy = "The constraints may be contradictory, or have no gradient here: check that they can all be met."
        if state.fingerprint == 0:
            remedy = "project_gradient never corrects the residual: use projected."
        yield f"not met for the last {count} steps. {remedy}"


def _advice(run: Run) -> str:
    """What to add to the finding that a bound is unmet, or "" for another method, or a λ at the user's cap."""
    if run.auto is None or run.is_capped.any():
        return ""
    size = abs(np.asarray(run.state.side_multiplier, float))
    more = f"alx.methods.auto(gain={3 * float(run.auto.gain):.3g})"
    if run.shared.steepest_slope == 0:
        return f" On values alone, auto has to guess how large λ must be: train with alx.value_and_grad, or try {more}."
    limit = run.auto.gain * ceiling(run.shared, run.state.side_multiplier != 0)
    if size.any() and np.sqrt(np.mean(size[size > 0] ** 2)) >= AT_CEILING * limit:
        return f" The multiplier is held back by auto's ceiling. If the bound can be met, {more} raises the ceiling."
    return f" To push harder, try {more}."


def _still_tightening(run: Run) -> Iterator[str]:
    """The finding that `auto`'s approach is not over."""
    if np.any(tightening := run.is_violated & (run.allowance > run.tolerance)):
        yield (
            f"the bound is still being tightened: for now auto allows a violation of "
            f"{np.max(run.allowance[tightening]):.3g}. Train for longer, or shorten the approach with "
            f"alx.methods.auto(approach_steps={int(run.shared.updates) // 2})."
        )
