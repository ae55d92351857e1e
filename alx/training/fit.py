"""`fit`, which trains a model, finishes it, and keeps the best of its tries.

The steps run in compiled chunks. JAX keeps those programs for later calls with the same `terms` and optimizer.
"""

import functools
import inspect
import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.tree_util import keystr
from tqdm import tqdm

from alx import _arrays, _checks, _models, _wrappers
from alx._arrays import PyTree, edit_nodes, is_inexact, nodes
from alx._wrappers import ConstrainedState
from alx.diagnostics.reporting import Report, report
from alx.diagnostics.rule import alpha_of, named_states, tolerance_of
from alx.diagnostics.tracking import metrics
from alx.measurement.uncertainty import REMEDY
from alx.methods.auto import Auto, auto
from alx.multipliers.gradients import checked_result, pooled_loss, value_and_grad
from alx.multipliers.state import DualState, pair_up
from alx.training.evaluation import fingerprint
from alx.training.finish import finish
from alx.wrappers.constrained import constrained

SEARCHED, JUDGED = 32, 1000  # Of batches that are drawn at random: those that finish searches on, and the most judged.
ERRORS = 3  # An equality on such batches holds if it is within this many standard errors.
MEMORY = 2**30  # The bytes of temporaries that one evaluation of a trained model may take.
ENTRIES, LONGEST_INTERVAL = 300, 10  # The history has about this many entries, and at least one in so many steps.
SHORT, LONG = 10, 100  # The entries that a chunk makes. It is long for light steps, so that the host's time is hidden.
LIGHT_BATCH, LIGHT_WORK = 2**11, 2**22  # The most rows, and rows times parameters, of a light step.
NEEDS_OBJECTIVE = (*_wrappers.LINE_SEARCHES, optax.contrib.ReduceLROnPlateauState, optax.contrib.MomoState)

History = dict[str, np.ndarray]

_STEP_BYTES: dict["Job", int] = {}  # The temporaries of each step on minibatches. XLA is slow to count them again.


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


class Run(NamedTuple):
    trainable: PyTree
    model_state: PyTree
    state: ConstrainedState  # The duals and the optimizer's state, in a form that `report` and `finish` take.


@dataclass(frozen=True)
class Job:
    """The static argument of the compiled programs. The bounds, the settings, the data and the key are not in it."""

    terms: Callable[..., Any]
    optimizer: optax.GradientTransformation
    merge: _models.Merge
    steps: int
    interval: int  # The steps between two entries of the history.
    entries: int  # Those that a chunk makes.
    draw: Callable[[PyTree, Array, Array], PyTree] | None
    rows: int  # Those of the data, or 1 if it holds no arrays.
    batch_size: int
    searches: bool  # Whether the optimizer has a line search.
    mesh: Mesh | None
    fingerprint: int = 0  # That of the three functions, so that a change in what they read compiles a new program.

    def call(self, model: PyTree, batch: PyTree, key: Array, train: bool) -> Any:
        """`terms` on a batch, with those of the keywords `key` and `train` that it names."""
        args, signature = (model,) if batch is self.draw is None else (model, batch), inspect.signature(self.terms)
        named = {"key", "train"} & (signature.parameters.keys() - signature.bind_partial(*args).arguments)
        result = self.terms(*args, **{name: jax.random.fold_in(key, 1) if name == "key" else train for name in named})
        loss, values = checked_result(result, has_aux=False)
        return pooled_loss(loss, None), values

    def __call__(self, model: PyTree, piece: tuple[Array, Array, PyTree]) -> tuple[Array, PyTree]:
        """The `terms` that `finish` is given. A piece is the run's key, a number, and rows, which are drawn if None."""
        key, number, batch = piece
        key = jax.random.fold_in(key, self.steps + number)
        if self.draw and batch is None:  # Each model draws from the same key, so that a rollout follows the model.
            batch = lax.stop_gradient(self.draw(model, jax.random.fold_in(key, 0), jnp.int32(self.steps - 1)))
        return self.call(model, batch, key, train=False)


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
            that returns a batch and can be compiled. With a function, up to 1,000 more batches judge the model.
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
    _checks.positive_integers(steps=steps, tries=tries, batch_size=1 if batch_size is None else batch_size)
    arrays = None if callable(data) else _as_arrays("data", data)
    sample = _held_out(held_out, data, confidence)
    job = _job(terms, params, optimizer, int(steps), data, arrays, batch_size)
    key = jax.random.key(key or 0) if isinstance(key, int | np.integer | None) else key
    settings = _settings(job, duals, tries)
    if confidence is not None:
        _check_claim(job, params, duals, (key, jnp.array(0), sample), confidence)
    arrays, results = jax.device_put(arrays), []
    with tqdm(total=tries * job.steps, unit="step", disable=not progress) as bar:
        for setting in settings:
            change = operator.methodcaller("replace", **{name: getattr(auto(**setting), name) for name in setting})
            result = _train(job, params, edit_nodes(duals, Auto, change), arrays, key, bar)
            results.append(_finish(job, replace(result, setting=setting), params, arrays, key, None))
            if results[-1].stopped == "interrupted":
                break
    best = min(results, key=_rank)
    best = replace(best, stopped="interrupted") if results[-1].stopped == "interrupted" else best
    # The try is chosen without the held-out rows, so the claim needs no correction for that choice.
    return best if sample is None else _finish(job, best, params, arrays if best.stopped else sample, key, confidence)


def _job(terms: Any, params: PyTree, optimizer: Any, steps: int, data: PyTree, arrays: PyTree, size: int | None) -> Job:
    trainable, state, merge = _models.split(params)
    opt_state = jax.eval_shape(_wrappers.inner_optimizer(optimizer).init, trainable)
    rows, draw = 1 if arrays is None else len(jax.tree.leaves(arrays)[0]), data if callable(data) else None
    if size is not None and arrays is None:
        raise ValueError("batch_size was given, but data holds no arrays to take batches from. Leave it out.")
    size = int(min(size or rows, rows))
    searches = bool(nodes(opt_state, _wrappers.LINE_SEARCHES))
    if searches and (draw or size < rows):
        raise ValueError("A line search needs the same data at every step. Pass arrays as data, and no batch_size.")
    if not all(map(is_inexact, jax.tree.leaves(trainable))):
        raise TypeError("params holds integers, which have no gradient. Make them floats, or close over them.")
    on_one = data is None or jax.local_device_count() == 1 or jax.config.values["jax_default_device"] is not None
    mesh = None if on_one else Mesh(np.array(jax.local_devices()), "rows")
    interval = min(math.ceil(steps / ENTRIES), LONGEST_INTERVAL)
    is_light = arrays is not None and size <= LIGHT_BATCH and size * optax.tree.size(trainable) <= LIGHT_WORK
    entries = LONG if is_light else SHORT
    job = Job(terms, optimizer, merge, steps, interval, entries, draw, rows, size, searches, mesh)

    def one_step(parts: PyTree, opt_state: optax.OptState, arrays: PyTree, key: Array, number: Array) -> PyTree:
        batch = draw(merge(*parts), key, number) if draw else jax.tree.map(lambda x: x[:size], arrays)
        update = None if nodes(opt_state, NEEDS_OBJECTIVE) else optimizer.update(parts[0], opt_state, parts[0])
        return job.call(merge(*parts), batch, key, train=True), update

    return replace(job, fingerprint=fingerprint(one_step, (trainable, state), opt_state, arrays, jax.random.key(0), 0))


def _held_out(held_out: PyTree, data: PyTree, confidence: float | None) -> PyTree:
    if (held_out is None) != (confidence is None):
        raise ValueError("A claim about new data needs both held_out and a confidence, such as confidence=0.95.")
    if held_out is not None and not callable(data):
        if len({jax.tree.structure(held_out), jax.tree.structure(data)}) > 1:
            raise ValueError("held_out must have the structure of data, and the same names= in any categorical column.")
        for (path, new), old in zip(jax.tree.leaves_with_path(held_out), jax.tree.leaves(data), strict=True):
            if hasattr(new, "columns") and hasattr(old, "columns") and list(new) != list(old):
                raise ValueError(f"held_out{keystr(path)} has the columns {list(new)}, but data has {list(old)}.")
    return _as_arrays("held_out", held_out)


def _check_claim(job: Job, params: PyTree, duals: PyTree, piece: PyTree, confidence: float) -> None:
    """Refuse a claim that `finish` would refuse, before the run and not after it."""
    alpha_of(duals, confidence)
    _, values = jax.eval_shape(lambda parts, piece: job(job.merge(*parts), piece), _models.split(params)[:2], piece)
    for name, _, value in pair_up(duals, values, "The value")[0]:
        if getattr(value, "tally", None) is getattr(value, "standard_error", None) is None:
            raise ValueError(f"{name} does not say how uncertain it is. {REMEDY}")


def _settings(job: Job, duals: PyTree, tries: int) -> list[dict[str, Any]]:
    windows = [dual.method.update_examples for _, dual in nodes(duals, DualState) if isinstance(dual.method, Auto)]
    if tries > 3 or (tries > 1 and (job.searches or not windows)):
        raise ValueError("tries runs up to 3 settings of methods.auto. With a line search or another method, use 1.")
    updates = job.steps // math.ceil(max([1, *windows]) / job.batch_size)
    return [{}, {"gain": 0.3, "approach_steps": max(updates // 2, 1)}, {"gain": 3.0}][:tries]


def _train(job: Job, params: PyTree, duals: PyTree, arrays: PyTree, key: Array, bar: tqdm) -> Fit:
    """The last finite state of a run."""
    run = _start(job, *_models.split(params)[:2], duals)
    if job.mesh is not None:
        run, arrays, key = jax.device_put((run, arrays, key), NamedSharding(job.mesh, PartitionSpec()))
    shuffled, length = _shuffled(job, key), job.entries * job.interval
    chunks, stopped = [], ""
    try:
        for first in range(0, job.steps, length):
            rows = np.fromiter(shuffled, (np.int32, job.batch_size), length) if job.batch_size < job.rows else None
            following, records, is_finite = _chunk(job, run, arrays, rows, key, first)
            needed = math.ceil((job.steps - first) / job.interval)
            chunks.append({name: np.asarray(column)[:needed] for name, column in records.items()})
            if not is_finite:
                stopped = "diverged"
                break
            run = following
            bar.set_postfix_str(_status(chunks[-1]), refresh=False)
            bar.update(min(length, job.steps - first))
        if rows is not None and job not in _STEP_BYTES:
            memory: Any = _chunk.lower(job, run, arrays, rows, key, first).compile().memory_analysis()
            _STEP_BYTES[job] = memory.temp_size_in_bytes + 1
    except KeyboardInterrupt:
        stopped = "interrupted"
    for _, state in nodes(run.state, optax.contrib.ScheduleFreeState):  # Its model is an average of its steps.
        run = run._replace(trainable=optax.contrib.schedule_free_eval_params(state, run.trainable))
    history = jax.tree.map(lambda *parts: np.concatenate(parts), *chunks) if chunks else {}
    run = run if job.mesh is None else jax.device_put(jax.device_get(run))
    loss = float(np.mean(history.get("loss", [np.nan])[-SHORT:]))
    return Fit(job.merge(*run[:2]), run.state.duals, run.state.inner_state, Report({}, ()), history, loss, {}, stopped)


def _shuffled(job: Job, key: Array) -> Iterator[np.ndarray]:
    """The row numbers of each minibatch, without end. Each epoch leaves out the rows that do not fill a batch."""
    random = np.random.default_rng(np.asarray(jax.random.key_data(key)))
    while True:
        yield from random.permutation(job.rows)[: job.rows - job.rows % job.batch_size].reshape(-1, job.batch_size)


@functools.partial(jax.jit, static_argnums=0)
def _start(job: Job, trainable: PyTree, model_state: PyTree, duals: PyTree) -> Run:
    state = ConstrainedState(duals, jnp.int32(0), job.optimizer.init(_arrays.copy(trainable)))
    if nodes(state, NEEDS_OBJECTIVE):
        state = constrained(job.optimizer, job.terms, duals).init(_arrays.copy(trainable))
    return _arrays.copy(Run(trainable, model_state, state))


@functools.partial(jax.jit, static_argnums=0)
def _chunk(job: Job, run: Run, arrays: PyTree, rows: Array | None, key: Array, first: Array) -> tuple[Run, dict, Array]:
    """The steps from `first` on. The last chunk stops early, so that it needs no program of its own."""

    def step(number: Array, carry: tuple[Run, Array]) -> tuple[Run, Array]:
        batch = arrays if rows is None else jax.tree.map(lambda x: x[_shard(job, rows[number - first])], arrays)
        run, loss = _step(job, carry[0], batch, key if job.searches else jax.random.fold_in(key, number), number)
        return run, carry[1] + loss

    def record(run: Run, start: Array) -> tuple[Run, dict[str, Array]]:
        stop = jnp.minimum(start + job.interval, job.steps)
        run, total = lax.fori_loop(start, stop, step, (run, jnp.zeros(())))
        loss = total / jnp.maximum(stop - start, 1).astype(total.dtype)
        return run, metrics(run.state) | {"step": stop, "loss": loss}

    run, records = lax.scan(record, run, first + job.interval * jnp.arange(job.entries))
    return _shard(job, run, None), records, _arrays.all_finite(run.trainable)


def _step(job: Job, run: Run, batch: PyTree, key: Array, number: Array) -> tuple[Run, Array]:
    model = job.merge(run.trainable, run.model_state)
    batch = _shard(job, job.draw(model, jax.random.fold_in(key, 0), number) if job.draw else batch)
    terms = functools.partial(job.call, batch=batch, key=key, train=True)

    def terms_at(trainable: PyTree) -> tuple[Array, PyTree]:
        return terms(job.merge(trainable, run.model_state))

    if nodes(run.state, NEEDS_OBJECTIVE):  # It evaluates the objective, to which `constrained` adds the penalty.
        terms(model)  # This advances the model's state. If it has none, XLA drops the call.
        loss, grads = _loss_and_gradient(lambda at: terms_at(at)[0], run)
        extra = {"value": loss, "grad": grads, "value_fn": lambda at: terms_at(at)[0]}
        optimizer = constrained(job.optimizer, lambda at: terms_at(at)[1], run.state.duals)
        updates, state = optimizer.update(grads, run.state, run.trainable, **extra)
    else:
        cadence: dict[str, Any] = {"num_examples": job.batch_size}
        for _, accumulating in nodes(run.state, optax.MultiStepsState):  # λ moves once for each move of the model.
            cadence |= {"update_examples": 0, "force": accumulating.mini_step == 0}
        loss, grads, duals = value_and_grad(terms)(model, run.state.duals, **cadence)
        updates, opt_state = job.optimizer.update(optax.tree.conj(grads), run.state.inner_state, run.trainable)
        state = run.state._replace(duals=duals, inner_state=opt_state)
    return Run(optax.apply_updates(run.trainable, updates), _models.split(model)[1], state), loss


def _shard(job: Job, tree: PyTree, axis: str | None = "rows") -> PyTree:
    """Ask the compiler to split the first axis over the devices, or not to. That changes no result but for rounding."""
    split = job.mesh and NamedSharding(job.mesh, PartitionSpec(axis))
    return jax.tree.map(lambda x: lax.with_sharding_constraint(x, split) if split and jnp.ndim(x) else x, tree)


def _loss_and_gradient(loss_at: Callable[[PyTree], Array], run: Run) -> tuple[Array, PyTree]:
    """L-BFGS's last search ended here and kept both, unless the model's state has moved since or they are complex."""
    is_kept = nodes(run.state, optax.ScaleByZoomLinesearchState) and not jax.tree.leaves(run.model_state)
    if is_kept and not any(map(jnp.iscomplexobj, jax.tree.leaves(run.trainable))):
        return optax.value_and_grad_from_state(loss_at)(run.trainable, state=run.state)
    return optax.tree.conj(jax.value_and_grad(loss_at)(run.trainable))


def _status(records: History) -> str:
    """The chunk's mean loss, and the mean value of the constraint that is furthest outside its bound."""
    names = [key.removesuffix("/violation") for key in records if key.endswith("/violation")]
    worst = sorted(names, key=lambda name: records[f"{name}/violation"].mean())[-1:]
    return f"loss {records['loss'].mean():.4g}" + "".join(f", {n} {records[f'{n}/value'].mean():.4g}" for n in worst)


def _rank(result: Fit) -> tuple[bool, int, float, float]:
    """Runs that ended come first, then feasible ones, then those nearest their bounds, and then the least loss."""
    excess = result.report.restoration.excess.values() if result.report.restoration else ()
    standing = [True, None, False].index(result.report.feasible)
    return bool(result.stopped), standing, max(excess, default=0) if standing else 0, result.loss


def _finish(job: Job, result: Fit, first: PyTree, arrays: PyTree, key: Array, confidence: float | None) -> Fit:
    """`finish` on the arrays, or on samples if there are none. Nothing here may lose the trained model."""
    why, state = _why_stopped(job, result, arrays, key), ConstrainedState(result.duals, jnp.int32(0), result.opt_state)
    if not result.stopped and jax.tree.leaves(result.duals):
        try:
            pieces = [(key, np.array(i), rows) for i, rows in enumerate(_pieces(job, arrays))]
            options = _for_samples(result.duals, len(pieces)) if arrays is None and pieces[1:] else {}
            options |= {"batches": pieces, "mask": _trained_leaves(first, result.params), "progress": False}
            model, verdict = finish(result.params, job, state, confidence, **options)
            return replace(result, params=model, report=verdict, loss=cast(Any, verdict.restoration).loss_after)
        except KeyboardInterrupt:
            return _finish(job, replace(result, stopped="interrupted"), first, arrays, key, confidence)
        except (TypeError, ValueError) as error:
            why = f"finish refused it: {error}"
    verdict = report(state)
    if why:
        verdict = replace(verdict, findings=(f"The model is not finished, because {why}", *verdict.findings))
    # The last minibatches say nothing about new data, nor about a value that finish could not measure on all the rows.
    if confidence is not None or (why and not result.stopped and job.batch_size < job.rows):
        unknown: Any = {"status": "unknown", "counts": {}, "reason": "It was not judged on all the data."}
        verdict = replace(verdict, constraints={name: replace(v, **unknown) for name, v in verdict.constraints.items()})
    return replace(result, report=verdict)


def _trained_leaves(first: PyTree, last: PyTree) -> PyTree:
    """The mask of the leaves that training has changed, or None if it changed none. The optimizer froze the others."""
    changed = jax.tree.map(lambda a, b: bool(jnp.any(a != b)), _models.split(first)[0], _models.split(last)[0])
    return changed if any(jax.tree.leaves(changed)) else None


def _pieces(job: Job, arrays: PyTree) -> list[PyTree]:
    """The arrays in pieces that fit in `MEMORY`, or None for each sample. Rows like a drawn batch are not cut."""
    size = job.batch_size * max(1, MEMORY // _STEP_BYTES.get(job, MEMORY))
    if arrays is None:
        is_random = job.draw or "key" in inspect.signature(job.terms).parameters
        return [None] * (min(max(job.steps, SEARCHED), JUDGED) if is_random else 1)
    if job.draw or (rows := len(jax.tree.leaves(arrays)[0])) <= size:
        return [arrays]
    return [jax.tree.map(operator.itemgetter(slice(i, i + size)), arrays) for i in range(0, rows, size)]


def _for_samples(duals: PyTree, count: int) -> dict[str, Any]:
    """The options of `finish` on `count` random batches. To hold an equality more closely would only fit their noise.

    The roughness of the values in training is about twice the standard deviation of one batch's value.
    """
    tolerance = {
        name: max(ERRORS * float(state.history.roughness.max()) / (2 * count**0.5), float(tolerance_of(state).min()))
        for name, state in named_states(duals).items()
        if isinstance(state, DualState) and state.kind == "equal_to"
    }
    return {"search_batches": SEARCHED, "tolerance": tolerance}


def _why_stopped(job: Job, result: Fit, arrays: PyTree, key: Array) -> str:
    if result.stopped != "diverged":
        return result.stopped and "the run was interrupted."
    for path, array in jax.tree.leaves_with_path(arrays):
        if is_inexact(array) and not np.isfinite(array).all():
            return f"data{keystr(path)} holds NaN or infinity. Drop or fill those entries."
    try:  # Under jit, a group or a label out of range can only give NaN. Outside jit, the rate says what is wrong.
        for rows in _pieces(job, arrays) if arrays is not None else ():
            job(job.merge(*_models.split(result.params)[:2]), (key, jnp.array(0), jax.device_put(rows)))
    except ValueError as error:
        return f"terms refuses the data: {error}"
    step = result.history["step"][np.argmin(np.append(np.isfinite(result.history["loss"][:-1]), False))]
    remedy = "Lower the learning rate or clip the gradient, and check terms for a logarithm, root or division at 0."
    return f"training diverged by step {step}. An earlier model is returned. {remedy}"


def _as_arrays(name: str, data: PyTree) -> PyTree:
    """`data` with each pandas column or frame as a NumPy array, checked to hold numbers with a common first axis."""

    def convert(path: tuple[Any, ...], leaf: Any) -> Any:
        if isinstance(leaf, Array):
            return leaf
        array = np.asarray(leaf)
        if array.dtype in (np.int64, np.uint64) and np.any(array != array.astype(jnp.result_type(array), copy=False)):
            raise ValueError(f"{name}{keystr(path)} holds integers that 32 bits cannot. Shift, scale or encode them.")
        if array.dtype.kind not in "OSUTMm":
            return array
        if not all(issubclass(kind, int | float | np.number | np.bool_) for kind in set(map(type, array.flat))):
            raise TypeError(
                f"{name}{keystr(path)} holds strings or other objects, which compiled code cannot read. "
                "Encode groups with alx.rates.categorical, labels as `column == '>50K'`, and features as numbers."
            )
        return array.astype(float)  # A frame with columns of both bools and floats.

    arrays = jax.tree.map_with_path(convert, data)
    rows = sorted({len(array) if array.ndim else 0 for array in jax.tree.leaves(arrays)})
    if data is not None and (len(rows) != 1 or not rows[0]):
        raise ValueError(f"{name} must hold arrays of one length, but has {rows}. Convert any list with np.asarray.")
    return arrays
