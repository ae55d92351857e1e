"""`fit`: train with `value_and_grad`, `finish`, and report."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
import optax
from jax import Array
from tqdm import tqdm

from alx import _models
from alx._trees import PyTree, edit_nodes, is_inexact, nodes
from alx.diagnostics.reporting import Report, report
from alx.diagnostics.rule import alpha_of, named_states
from alx.measurement.measurement import checked
from alx.methods import auto
from alx.methods.auto import Auto
from alx.multipliers.state import DualState
from alx.training.data import Data, as_arrays, count, pieces
from alx.training.finish import finish
from alx.training.loop import DIVERGED, INTERRUPTED, History, Loop


@dataclass(frozen=True, eq=False)
class Fit:
    """What `fit` returns. It prints as its loss and its report.

    Attributes:
        params: The trained and finished model.
        duals: The constraints, with the multipliers at which training ended.
        report: The `Report` on `params`: about new data if `held_out` was given, and else about the training data.
        history: The "step", the mean "loss" since the last entry, and `metrics`, every 1 to 10 steps. `plot` draws it.
        loss: The loss of `params` on all the training data; NaN if the run stopped early.
        setting: The arguments of `methods.auto` that won among the `tries`; empty for those that were given.
        stopped: "diverged" or "interrupted" if the run stopped early, in which case `params` is not finished; else "".
    """

    params: PyTree
    duals: PyTree
    report: Report
    history: History
    loss: float = np.nan
    setting: dict[str, float] = field(default_factory=dict)
    stopped: str = ""

    def __repr__(self) -> str:
        setting = ", ".join(f"{name}={value:g}" for name, value in self.setting.items())
        return f"Training loss {self.loss:.5g}{f', best with method=auto({setting})' if setting else ''}\n{self.report}"


def fit(
    terms: Callable[..., tuple[Any, PyTree]],
    params: PyTree,
    duals: PyTree,
    optimizer: optax.GradientTransformation,
    steps: int,
    data: PyTree = None,
    *,
    batch_size: int | None = None,
    key: Array | int | None = None,
    tries: int = 1,
    held_out: PyTree = None,
    confidence: float | None = None,
    progress: bool = True,
) -> Fit:
    """Train a model under constraints, `finish` it, and judge it. Call it outside jit. docs/fit.md has examples.

    Each batch is split over the local devices. After Ctrl-C, or if training diverges, the run so far is returned.

    Args:
        terms: `terms(params, batch)`, or `terms(params)` without `data`, returns the loss and what `penalty` takes.
            An argument named `key` is given a new random key at each step. One named `train` is given True in
            training, and False when the model is finished and judged.
        params: A pytree of arrays, or a Flax NNX or Equinox model. It is not changed.
        duals: A `DualState`, or any pytree of them.
        optimizer: An Optax optimizer. It may be `projected`, or L-BFGS.
        steps: The number of steps of the optimizer.
        data: A pytree of arrays or pandas columns with a common first axis, or a function `data(params, key, step)`
            that returns a batch and can be compiled. A function's model is finished and judged on 32 further batches.
        batch_size: The rows in each shuffled minibatch. By default every step uses all of them.
        key: The random key, or an integer seed, for shuffling, `data` and `terms`. By default 0.
        tries: Train up to three times, and keep the feasible model with the least training loss. The second try uses
            `methods.auto` with `gain=0.3` and an approach of half the run, and the third with `gain=3`.
        held_out: Rows that the model is not trained on, in the form of a batch. The chosen model is finished on them.
        confidence: With `held_out`, the confidence with which the bounds must hold on new data, as in `finish`.
        progress: Whether to show a progress bar on stderr.

    Example:
        >>> result = alx.fit(lambda w: ((w - 3) ** 2, w), 0.0, alx.at_most(1.0), optax.sgd(0.05), 500, progress=False)
        >>> print(f"{result.params:.2f} {result.loss:.1f} {result.report.feasible}")
        1.00 4.0 True
    """
    loop = Loop(Data(terms, data, steps, batch_size, key), params, optimizer)
    return Trainer(loop, tries, held_out, confidence, progress).fit(duals)


class Trainer:
    """All of `fit` but the constraints, so that `frontier` can use one compiled loop for several sets of them."""

    def __init__(self, loop: Loop, tries: int, held_out: PyTree, confidence: float | None, progress: bool) -> None:
        if (held_out is None) != (confidence is None):
            raise ValueError("A claim about new data needs both held_out and a confidence, such as confidence=0.95.")
        self.loop, self.data, self.confidence, self.progress = loop, loop.data, confidence, progress
        self.tries = count("tries", tries)
        self.held_out = None if held_out is None else as_arrays("held_out", held_out)
        self.loss_on = jax.jit(self._loss_on)

    def fit(self, duals: PyTree) -> Fit:
        if self.confidence is not None:
            alpha_of(duals, self.confidence)  # This refuses a bad confidence before the run, not after it.
        settings, results = self._settings(duals), []
        with tqdm(total=self.tries * self.loop.steps, unit="step", disable=not self.progress) as bar:
            for setting in settings:
                results.append(result := self._try(duals, setting, bar))
                if result.stopped == INTERRUPTED:
                    return self._stop(_best(results[:-1]), INTERRUPTED) if results[:-1] else result
        best = _best(results)
        if self.held_out is None or best.stopped:
            return best
        # The try was chosen without the held-out rows, so the claim needs no correction for that choice.
        return self._finish(best, self.data.on_rows, pieces(self.held_out, self.loop.rows_at_once), self.confidence)

    def _settings(self, duals: PyTree) -> list[dict[str, float]]:
        windows = [dual.method.update_examples for _, dual in nodes(duals, DualState) if isinstance(dual.method, Auto)]
        if self.tries > 3 or (self.tries > 1 and (self.loop.searches or not windows)):
            raise ValueError("tries runs up to 3 settings of methods.auto. With a line search or another rule, use 1.")
        updates = self.loop.steps // math.ceil(max([1, *windows]) / self.data.batch_size)
        return [{}, {"gain": 0.3, "approach_steps": max(updates // 2, 1)}, {"gain": 3.0}][: self.tries]

    def _try(self, duals: PyTree, setting: dict[str, float], bar: tqdm) -> Fit:
        run, history, stopped = self.loop.train(edit_nodes(duals, DualState, lambda d: _with(d, setting)), bar)
        model = self.loop.parts.merge(run.trainable, run.model_state)
        result = Fit(model, run.duals, Report({}, ()), history, setting=setting)
        if stopped:
            return self._stop(result, stopped, _why_diverged(history, self.data) if stopped == DIVERGED else "")
        return self._finish(result, *self.data.final(self.loop.rows_at_once), None)

    def _finish(self, result: Fit, terms: Callable[..., Any], batches: list[PyTree], confidence: float | None) -> Fit:
        """`finish` on the batches, and the loss on the training data. No error here may lose the trained model."""
        try:
            try:
                trainable, state, _ = _models.split(result.params)
                values = lambda p, b: terms(_models.for_inference(self.loop.parts.merge(p, state)), b)[1]  # noqa: E731
                trainable, verdict = finish(
                    trainable, values, result.duals, confidence, batches=batches, progress=False
                )
                result = replace(result, params=self.loop.parts.merge(trainable, state), report=verdict)
            except (TypeError, ValueError) as error:
                result = self._stop(result, "", f"finish refused it: {error}")
            arrays, batches = _models.split(result.params)[:2], self.data.final(self.loop.rows_at_once)[1]
            losses, weights = np.array([self.loss_on(*arrays, batch) for batch in batches], float).T
            return replace(result, loss=float(np.average(losses, weights=weights)))
        except KeyboardInterrupt:
            return self._stop(result, INTERRUPTED)

    def _loss_on(self, trainable: PyTree, state: PyTree, batch: PyTree) -> tuple[Array, Array | int]:
        terms = self.data.on_sample if self.data.arrays is None else self.data.on_rows
        loss = checked("The loss", terms(_models.for_inference(self.loop.parts.merge(trainable, state)), batch)[0], ())
        return loss.value, len(jax.tree.leaves(batch)[0]) if loss.weight is None else loss.weight

    def _stop(self, result: Fit, stopped: str, why: str = "") -> Fit:
        """A model that was not finished is judged by its last steps of training, which say nothing of new data."""
        recent = report(result.duals)
        unknown: dict[str, Any] = {"status": "unknown", "counts": {}, "reason": "It was not judged on held_out."}
        verdicts = {name: replace(v, **unknown) if self.confidence else v for name, v in recent.constraints.items()}
        finding = f"The model is not finished, because {why or 'the run was interrupted.'}"
        return replace(result, report=Report(verdicts, (finding, *recent.findings)), stopped=stopped)


def _with(dual: DualState, setting: dict[str, float]) -> DualState:
    if not setting or not isinstance(rule := dual.method, Auto):
        return dual
    return dual.replace(
        method=auto(**setting, update_examples=rule.update_examples, max_multiplier=rule.max_multiplier)
    )


def _best(results: list[Fit]) -> Fit:
    """The feasible result with the least loss, or else the one whose violations are least beside the others'."""
    ended = [result for result in results if np.isfinite(result.loss)] or results[:1]
    if near := [r for r in ended if r.report.feasible] or [r for r in ended if r.report.feasible is None]:
        return min(near, key=lambda result: result.loss)
    violations = np.array([_violations(result) for result in ended])
    return ended[np.argmin(np.nansum(violations / np.fmax(violations.max(0), 1e-30), axis=1))]


def _violations(result: Fit) -> list[float]:
    verdicts = [(dual, result.report.constraints[name]) for name, dual in named_states(result.duals).items()]
    return [abs(np.asarray(dual.bound)[v.index] - v.value).min() * (v.status == "violated") for dual, v in verdicts]


def _why_diverged(history: History, data: Data) -> str:
    losses, steps = history["loss"], history["step"]
    last = np.argmin(np.append(np.isfinite(losses[:-1]), False))
    cause = "Lower the learning rate or clip the gradient, and check terms for a logarithm, root or division at 0."
    if any(is_inexact(array) and not np.isfinite(array).all() for array in jax.tree.leaves(data.arrays)):
        cause = "The data holds NaN or infinity. Drop or fill those entries."
    course = f", when the loss had gone from {losses[0]:.3g} to {losses[last - 1]:.3g}" if last else ""
    return f"training diverged by step {steps[last]}{course}. An earlier, finite model is returned. {cause}"
