"""`report`: a plain verdict on a run."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from alx import _checks, _models
from alx._arrays import PyTree, nodes
from alx._wrappers import ConstrainedState
from alx.diagnostics import findings, rule, verdicts
from alx.diagnostics.verdicts import Verdict, judge_projection, projection_rows
from alx.measurement.measurement import checked, one_class
from alx.multipliers.state import DualState, pair_up

Tolerance = float | dict[str, float] | None

COLUMNS = "constraint", "element", "value", "count", "low", "high", "multiplier", "status"
PRINTED = 200  # The most rows of an audit that are printed.


@dataclass(frozen=True)
class Restoration:
    """What `finish` did.

    Attributes:
        loss_before: The loss of the model that it was given, or None if `terms` returned no loss.
        loss_after: The loss of the model that it returned.
        moved: Whether these are different models.
        formats: The 16-bit dtypes for which it left a margin: the inequalities still hold after rounding to them.
        excess: For each constraint, how far outside the nearest point found was. It is negative inside.
        conflicts: Each set of bounds that cannot be met together, with the value that each reaches if the others hold.
        passes: How many times it went through the data.
    """

    loss_before: float | None
    loss_after: float | None
    moved: bool
    formats: tuple[str, ...]
    excess: dict[str, float]
    conflicts: list[dict[str, float]]
    passes: int

    def __str__(self) -> str:
        if not self.moved:
            return "finish did not move the model."
        margin = f"It left a margin for {' and '.join(self.formats)}." if self.formats else "It left no 16-bit margin."
        if self.loss_before is None:
            return f"finish did not see the loss, and took the shortest move. {margin}"
        return f"finish took the loss from {self.loss_before:.5g} to {self.loss_after:.5g}. {margin}"


class Audit(dict[str, np.ndarray]):
    """A dict of columns with a row for each element. It prints as a table, and `pandas.DataFrame` takes it."""

    def __repr__(self) -> str:
        rows = [tuple(map(_text, row)) for row in zip(*(column[:PRINTED] for column in self.values()), strict=True)]
        rest = len(self["status"]) - len(rows)
        return "\n".join(aligned([tuple(self), *rows]) + [f"... and {rest:,} more rows"] * (rest > 0))


@dataclass(frozen=True, repr=False)
class Report:
    """What `report` returns. It prints as a table, and is true only if feasible.

    Attributes:
        constraints: Each constraint's `Verdict`, by name.
        findings: Trouble seen, in plain words and with a remedy. Empty for a healthy run.
        restoration: From `finish`, what it did and what that cost. Otherwise None.
    """

    constraints: dict[str, Verdict]
    findings: tuple[str, ...]
    restoration: Restoration | None = None

    @property
    def feasible(self) -> bool | None:
        """True if every element is shown to hold, False if one is shown to be broken, and otherwise None."""
        statuses = {verdict.status for verdict in self.constraints.values()}
        return False if "violated" in statuses else None if "unknown" in statuses else True

    def __bool__(self) -> bool:
        return self.feasible is True

    def audit(self) -> Audit:
        """Every element's constraint, name, value, count, interval (`low`, `high`), multiplier and status.

        The count is that of the rows behind a rate or a mean, and for a gap that of its smaller group. For other values
        it is their weight, and without values it is the number of observations.

        Example:
            >>> rate = alx.rates.positive_rate([2.0, -1.0, -3.0, -1.0], ["a", "a", "b", "a"])
            >>> alx.report({"flagged": alx.at_most(0.3, shape=2)}, {"flagged": rate}).audit()
            constraint  element  value    count  low      high     multiplier  status
            flagged     a        0.33333  3      0.33333  0.33333  0           violated
            flagged     b        0        1      0        0        0           slack
        """
        tables = []
        for name, verdict in self.constraints.items():
            # A projection keeps only the worst residual of each constraint.
            known = verdict.elements or {"value": verdict.value, "status": verdict.status}
            shape, labels = np.shape(known["value"]), known.get("element")
            if labels is None:
                labels = np.reshape([", ".join(map(str, index)) for index in np.ndindex(shape)], shape)
            known = known | {"constraint": name, "element": labels}
            tables.append([np.broadcast_to(known.get(column, np.nan), shape).ravel() for column in COLUMNS])
        return Audit(zip(COLUMNS, map(np.concatenate, zip(*tables, strict=True)), strict=True))

    def __repr__(self) -> str:
        header = "constraint", "value", "+/-", "bound", "mean multiplier", "peak", "cumulative", "status"
        lines = aligned([header, *(_row(name, verdict) for name, verdict in self.constraints.items())])
        summary = {True: "Feasible.", False: "Not feasible.", None: "Not enough to judge."}[self.feasible]
        explained = {name: v for name, v in self.constraints.items() if self.feasible is None or v.certified}
        notes = [*(f"{name}{_element(v)}: {v.reason}" for name, v in explained.items() if v.reason), *self.findings]
        summary += f" {self.restoration}" if self.restoration else ""
        return "\n".join([*lines, summary, *(f"- {note}" for note in notes)])


def _element(verdict: Verdict) -> str:
    return "" if not verdict.index else f"[{verdict.label or ', '.join(map(str, verdict.index))}]"


def aligned(rows: list[tuple[str, ...]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _text(cell: str | float | None, digits: int = 5) -> str:
    if isinstance(cell, str):
        return cell
    if cell is None or np.isnan(cell):
        return "-"
    return f"{cell:.0f}" if float(cell).is_integer() and abs(cell) < 1e9 else f"{cell:.{digits}g}"


def _row(name: str, verdict: Verdict) -> tuple[str, ...]:
    status: str = verdict.status
    if sum(verdict.counts.values()) > 1:
        counts = ", ".join(f"{count:,} {label}" for label, count in reversed(verdict.counts.items()))
        status += f" ({counts}; worst is {_element(verdict)})"
    over_the_run = _text(verdict.price, 4), _text(verdict.peak, 3), _text(verdict.cumulative, 3)
    return name, _text(verdict.value), _text(verdict.uncertainty, 1), verdict.bound, *over_the_run, status


def report(
    duals_or_opt_state: PyTree, values: PyTree = None, *, tolerance: Tolerance = None, confidence: float | None = None
) -> Report:
    """Say whether each constraint holds, and what looks wrong with the run. Call it outside jit.

    Each element gets an interval for its value. It holds if the whole interval is within the tolerance of the
    allowed range, is violated if none of it is, and is otherwise unknown. So a constraint that binds under
    minibatch noise is unknown until it is given `values`. docs/verdict.md has the rule and its error rates.

    Args:
        duals_or_opt_state: A `DualState`, a pytree of them, or an optimizer state that holds `constrained`
            or `projected`. After `pmap`, take one replica's copy first.
        values: What to judge, as given to `penalty`: say, the values on the whole data set. They are taken
            as exact. By default the recent observations are judged, allowing for their noise.
        tolerance: In the constraint's own units: a number, or a dict by name. By default a thousandth of
            the bound; for a bound of 0, of the greatest distance from it seen, up to 1e-3; and for a projection, what
            the rounding of the parameters that it reads could explain.
        confidence: Take `values` as a held-out sample, and say whether the bounds hold on new data. The answer is
            wrong with probability 1 − `confidence` at most, over all the constraints together. Each value must say
            how uncertain it is, as those from `alx.rates` and `alx.mean` do.

    Example:
        >>> alx.report({"gap": alx.between(-0.02, 0.02), "recall": alx.at_least(0.8)}, {"gap": 0.03, "recall": 0.9})
        constraint  value  +/-  bound          mean multiplier  peak  cumulative  status
        gap         0.03   0    [-0.02, 0.02]  0                0     0           violated
        recall      0.9    0    >= 0.8         0                0     0           slack
        Not feasible.
    """
    duals_or_opt_state = _models.unwrapped(duals_or_opt_state)
    if _checks.is_traced((duals_or_opt_state, values)):
        raise TypeError("report was given traced values. Call it outside jit; inside, use alx.metrics.")
    states = rule.named_states(duals_or_opt_state)
    if stacked := [name for name, state in states.items() if np.ndim(state.skipped)]:
        raise ValueError(
            f"{stacked[0]} is a stack of states, as vmap, pmap or scan returns. "
            "Report on one of them: jax.tree.map(lambda leaf: leaf[0], state)."
        )
    given = _given(duals_or_opt_state, states, values)
    tolerances = _tolerances(tolerance, list(states | projection_rows(states)))
    alpha = None if confidence is None else _alpha(states, given, confidence)
    judged, runs, notes = {}, [], []
    for name, state in zip(states, jax.device_get(list(states.values())), strict=True):
        if isinstance(state, DualState):
            judged[name], run = _judge_dual(name, state, given.get(name), tolerances[name], alpha)
            runs.append(run)
            found = [findings.ONE_CLASS] if one_class(given.get(name)) else []
        elif isinstance(state, ConstrainedState):
            found = list(findings.skipped_steps(state.skipped))
        else:
            judged |= (rows := judge_projection(name, state, tolerances))
            found = list(findings.projection_findings(state, rows))
        notes += [f"{name}: {finding}" for finding in found]
    return Report(judged, tuple(dict.fromkeys([*findings.dual_findings(runs), *notes])))


def _judge_dual(
    name: str, state: DualState, given: PyTree, tolerance: Any, alpha: float | None
) -> tuple[Verdict, findings.Run]:
    tolerance = np.asarray(rule.tolerance_of(state, tolerance))
    evidence = recent = verdicts.by_history(state, tolerance)
    names = state.names
    if given is not None:
        measured = checked(f"values[{name}]", given, state.shape)
        estimate = verdicts.of_values(f"values[{name}]", state, given, alpha)
        evidence, names = verdicts.by_values(state, estimate, measured, tolerance), names or measured.names
    verdict = verdicts.verdict_of(state, evidence, names)
    if alpha is not None:
        verdict = verdicts.with_what_a_sample_shows(verdict, state, evidence, measured, tolerance, alpha)
    return verdict, findings.Run(name, state, recent, evidence.status, tolerance)


def _alpha(states: dict[str, rule.State], given: dict[str, Any], confidence: float) -> float:
    duals = {name: state for name, state in states.items() if isinstance(state, DualState)}
    if not given or any(entry is None for entry in given.values()):
        raise ValueError(f"confidence is about a held-out sample, so it needs values for each of {list(duals)}.")
    return rule.alpha_of(duals, confidence)


def _given(tree: PyTree, states: dict[str, rule.State], values: PyTree) -> dict[str, Any]:
    """Each dual state's entry of `values`, which has the structure of the duals."""
    if values is None:
        return {}
    wrappers = [state for state in states.values() if isinstance(state, ConstrainedState)]
    duals = [state.duals for state in wrappers] if wrappers else [tree]
    names = [name for name, state in states.items() if isinstance(state, DualState)]
    if not names:
        raise ValueError("values was given, but there is no dual state to judge it by. A projection judges itself.")
    leaves = jax.tree.leaves(duals, lambda node: isinstance(node, DualState))
    if len(leaves) != len(nodes(duals, DualState)) or len(leaves) != len(names):
        raise ValueError("With values, pass report the duals alone, or an optimizer state that holds them all.")
    entries, _ = pair_up(duals[0] if len(duals) == 1 else duals, values, "values")
    return {name: entry for name, (_, _, entry) in zip(names, entries, strict=True)}


def _tolerances(tolerance: Tolerance, names: list[str]) -> dict[str, Any]:
    by_name = tolerance if isinstance(tolerance, dict) else dict.fromkeys(names, tolerance)
    if unknown := set(by_name) - set(names):
        raise ValueError(f"tolerance names {sorted(unknown)}, but the constraints are {names}.")
    return {n: None if by_name.get(n) is None else _checks.setting("tolerance", by_name[n], at_least=0) for n in names}
