"""`fit`: train with `value_and_grad`, then `finish`, and keep the best of the tries."""

import inspect
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from tqdm import tqdm

from alx import _models
from alx._trees import PyTree, edit_nodes, is_inexact, nodes
from alx.diagnostics.reporting import Report, report
from alx.diagnostics.rule import alpha_of
from alx.methods.auto import Auto, auto
from alx.multipliers.state import DualState
from alx.training.finish import finish
from alx.training.loop import History, Loop, as_arrays, columns_of, count, states_of, with_plain_loss

SAMPLES = 32  # The batches on which a model is finished and judged, when they are drawn at random.


@dataclass(frozen=True, eq=False)
class Fit:
    """What `fit` returns. It prints as its loss and its report.

    Attributes:
        params: The trained and finished model.
        duals: The constraints, with the multipliers at which training ended.
        opt_state: The optimizer's last state.
        report: The `Report` on `params`: about new data if `held_out` was given, and else about the training data.
        history: The "step", the mean "loss" since the last entry, and `metrics`, every 1 to 10 steps. `plot` draws it.
        loss: The loss on all of `held_out` if that was given, and else on the training data. For a model that is not
            finished, it is the mean over the last steps.
        setting: The arguments of `methods.auto` that won among the `tries`. It is empty if the first try won.
        stopped: "diverged" or "interrupted" if the run stopped early, and otherwise "".
    """

    params: PyTree
    duals: PyTree
    opt_state: optax.OptState
    report: Report
    history: History
    loss: float
    setting: dict[str, Any]
    stopped: str

    def __repr__(self) -> str:
        return f"Loss {self.loss:.5g}{f', with auto(**{self.setting})' if self.setting else ''}\n{self.report}"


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
            that returns a batch and can be compiled. With a function, 32 more batches finish and judge the model.
        batch_size: The rows in each shuffled minibatch. By default every step uses all of them.
        key: The random key, or an integer seed, for shuffling, `data` and `terms`. By default 0.
        tries: Train up to three times, and keep the feasible model with the least training loss. The second try uses
            `methods.auto` with `gain=0.3` and an approach of half the run, and the third with `gain=3`.
        held_out: Rows that the model is not trained on, in the form of a batch. The chosen model is finished on
            them, which may move it: a third of the rows give the direction, and the report judges the others.
        confidence: With `held_out`, the confidence with which the bounds must hold on new data, as in `finish`.
        progress: Whether to show a progress bar on stderr.

    Example:
        >>> result = alx.fit(lambda w: ((w - 3) ** 2, w), 0.0, alx.at_most(1.0), optax.sgd(0.05), 500, progress=False)
        >>> print(f"{result.params:.2f} {result.loss:.1f} {result.report.feasible}")
        1.00 4.0 True
    """
    loop = Loop(terms, params, optimizer, steps, data, batch_size, key)
    return fit_with(loop, duals, tries, held_out, confidence, progress)


def fit_with(loop: Loop, duals: PyTree, tries: int, held_out: PyTree, confidence: float | None, progress: bool) -> Fit:
    """`fit`, with a loop that `frontier` can use again for other bounds."""
    for path, columns in columns_of(held_out).items():
        if columns != loop.columns.get(path, columns):
            raise ValueError(f"held_out{path} has the columns {columns}. Give it those of data, {loop.columns[path]}.")
    held_out, settings, results = as_arrays("held_out", held_out), _settings(loop, duals, tries), []
    if (held_out is None) != (confidence is None):
        raise ValueError("A claim about new data needs both held_out and a confidence, such as confidence=0.95.")
    if confidence is not None:
        if not loop.draw and len({jax.tree.structure(held_out), jax.tree.structure(loop.arrays)}) > 1:
            raise ValueError("held_out must have the structure of data, and the same names= in any categorical column.")
        alpha_of(duals, confidence)  # This refuses a bad confidence before the run, not after it.
    with tqdm(total=tries * loop.steps, unit="step", disable=not progress) as bar:
        for setting in settings:
            change = operator.methodcaller("replace", **{name: getattr(auto(**setting), name) for name in setting})
            run, history, stopped = loop.train(edit_nodes(duals, Auto, change), bar)
            model, loss = loop.parts.merge(*run[:2]), float(np.mean(history.get("loss", [np.nan])[-10:]))
            result = Fit(model, run.duals, run.opt_state, Report({}, ()), history, loss, setting, stopped)
            results.append(_finish(loop, result, loop.arrays, None))
            if results[-1].stopped == "interrupted":
                break
    best = min(results, key=_rank)
    best = replace(best, stopped="interrupted") if results[-1].stopped == "interrupted" else best
    # The try is chosen without the held-out rows, so the claim needs no correction for that choice.
    return best if held_out is None else _finish(loop, best, held_out, confidence)


def _settings(loop: Loop, duals: PyTree, tries: int) -> list[dict[str, Any]]:
    windows = [dual.method.update_examples for _, dual in nodes(duals, DualState) if isinstance(dual.method, Auto)]
    if count("tries", tries) > 3 or (tries > 1 and (loop.searches or not windows)):
        raise ValueError("tries runs up to 3 settings of methods.auto. With a line search or another method, use 1.")
    updates = loop.steps // math.ceil(max([1, *windows]) / loop.batch_size)
    return [{}, {"gain": 0.3, "approach_steps": max(updates // 2, 1)}, {"gain": 3.0}][:tries]


def _rank(result: Fit) -> tuple[bool, int, float, float]:
    """Runs that ended come first, then feasible ones, then those nearest their bounds, and then the least loss."""
    excess = result.report.restoration.excess.values() if result.report.restoration else ()
    standing = [True, None, False].index(result.report.feasible)
    return bool(result.stopped), standing, max(excess, default=0) if standing else 0, result.loss


def _finish(loop: Loop, result: Fit, arrays: PyTree, confidence: float | None) -> Fit:
    """`finish` on `arrays`, or on fresh samples if there are none. Nothing here may lose the trained model."""

    def terms(model: PyTree, batch: PyTree) -> tuple[Array, PyTree]:
        model, key = _retract(loop, result, model)[0], batch[0] if arrays is None else loop.key
        if loop.draw and arrays is None:  # Each model draws from the same key, so that a rollout follows the model.
            batch = lax.stop_gradient(loop.draw(model, jax.random.fold_in(key, 0), jnp.int32(loop.steps - 1)))
        return with_plain_loss(*loop.call(model, batch, key, train=False))

    why = _why_diverged(loop, result.history) if result.stopped == "diverged" else "the run was interrupted."
    if not result.stopped and jax.tree.leaves(result.duals):
        try:
            batches = _batches(loop, arrays)
            model, verdict = finish(result.params, terms, result.duals, confidence, batches=batches, progress=False)
            model, projections = _retract(loop, result, model)
            loss = cast(Any, verdict.restoration).loss_after
            return replace(result, params=model, report=_join(verdict, *map(report, projections)), loss=loss)
        except KeyboardInterrupt:
            result = replace(result, stopped="interrupted")
        except (TypeError, ValueError) as error:
            why = f"finish refused it: {error}"
    findings = (f"The model is not finished, because {why}",) * bool(result.stopped or jax.tree.leaves(result.duals))
    recent = _join(Report({}, findings), *map(report, states_of(result.duals, result.opt_state)))
    if confidence is not None:  # The last steps of training say nothing about new data.
        unknown: Any = {"status": "unknown", "counts": {}, "reason": "It was not judged on held_out."}
        recent = replace(recent, constraints={name: replace(v, **unknown) for name, v in recent.constraints.items()})
    return replace(result, report=recent)


def _batches(loop: Loop, arrays: PyTree) -> list[PyTree]:
    """The arrays in pieces that fit in memory. Without arrays, the key of each sample."""
    if arrays is None:
        is_random = loop.draw or "key" in inspect.signature(loop.terms).parameters
        return list(jax.random.split(jax.random.fold_in(loop.key, loop.steps), (SAMPLES if is_random else 1, 1)))
    if loop.draw:  # These are held-out rows, in the form of one batch.
        return [arrays]
    starts = range(0, len(jax.tree.leaves(arrays)[0]), loop.rows_at_once)
    return [jax.tree.map(operator.itemgetter(slice(i, i + loop.rows_at_once)), arrays) for i in starts]


def _retract(loop: Loop, result: Fit, model: PyTree) -> tuple[PyTree, list[PyTree]]:
    """The model put back on a `projected` optimizer's constraints by a step with no gradient, and their states.

    `finish` cannot see those constraints. It keeps them because it measures only models that have been put back.
    """
    if not states_of(None, result.opt_state):
        return model, []
    trainable, state, merge = _models.split(model)
    at = lax.stop_gradient(trainable)
    updates, opt_state = jax.jit(loop.optimizer.update)(optax.tree.zeros_like(at), loop.optimizer.init(at), at)
    return merge(optax.apply_updates(trainable, updates), state), states_of(None, opt_state)


def _join(first: Report, *others: Report) -> Report:
    constraints = {name: verdict for one in (first, *others) for name, verdict in one.constraints.items()}
    return replace(first, constraints=constraints, findings=sum((one.findings for one in others), first.findings))


def _why_diverged(loop: Loop, history: History) -> str:
    losses, last = history["loss"], np.argmin(np.append(np.isfinite(history["loss"][:-1]), False))
    remedy = "Lower the learning rate or clip the gradient, and check terms for a logarithm, root or division at 0."
    for path, array in jax.tree.leaves_with_path(loop.arrays):
        if is_inexact(array) and not np.isfinite(array).all():
            return f"data{jax.tree_util.keystr(path)} holds NaN or infinity. Drop or fill those entries."
    course = f", when the loss had gone from {losses[0]:.3g} to {losses[last - 1]:.3g}" if last else ""
    return f"training diverged by step {history['step'][last]}{course}. An earlier model is returned. {remedy}"
