"""The training loop of `fit`: its data, and one compiled chunk of steps that is called until the run ends."""

import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from tqdm import tqdm

from alx import _models, _trees, _wrappers
from alx._trees import PyTree, nodes
from alx.diagnostics.tracking import metrics
from alx.measurement.measurement import checked
from alx.multipliers.gradients import value_and_grad
from alx.multipliers.penalty import differentiable
from alx.projection.transformations import ProjectionState
from alx.wrappers.constrained import constrained

RECORDS = 10  # The entries of the history in each chunk. One is made every 1 to 10 steps.
MEMORY = 2**30  # The bytes of temporaries that one evaluation of a trained model may take.
NEEDS_OBJECTIVE = (*_wrappers.LINE_SEARCHES, optax.contrib.ReduceLROnPlateauState, optax.contrib.MomoState)

History = dict[str, np.ndarray]


class Run(NamedTuple):
    trainable: PyTree
    model_state: PyTree
    opt_state: optax.OptState
    duals: PyTree


class Loop:
    """Trains copies of one model. The bounds, the settings, the data and the key are arguments of the chunk."""

    def __init__(
        self,
        terms: Callable[..., Any],
        params: PyTree,
        optimizer: optax.GradientTransformation,
        steps: int,
        data: PyTree,
        batch_size: int | None,
        key: Array | int | None,
    ) -> None:
        self.terms, self.parts, self.optimizer = terms, _models.split(params), _wrappers.inner_optimizer(optimizer)
        self.steps, self.interval = count("steps", steps), min(math.ceil(steps / 300), 10)
        self.draw: Callable[[PyTree, Array, Array], PyTree] | None = data if callable(data) else None
        self.arrays = None if self.draw else as_arrays("data", data)
        self.has_data, self.columns, self.rows_at_once = data is not None, columns_of(data), 0
        self.rows = 1 if self.arrays is None else len(jax.tree.leaves(self.arrays)[0])
        self.batch_size = self.rows if batch_size is None else min(count("batch_size", batch_size), self.rows)
        self.key = jax.random.key(key or 0) if isinstance(key, int | np.integer | None) else key
        opt_state = jax.eval_shape(optimizer.init, self.parts.trainable)
        self.needs_objective, self.searches = (nodes(opt_state, x) for x in (NEEDS_OBJECTIVE, _wrappers.LINE_SEARCHES))
        if batch_size is not None and self.arrays is None:
            raise ValueError("batch_size was given, but data holds no arrays to take batches from. Leave it out.")
        if self.searches and (self.draw or self.batch_size < self.rows):
            raise ValueError("A line search needs the same data at every step. Pass arrays as data, and no batch_size.")
        if not all(map(_trees.is_inexact, jax.tree.leaves(self.parts.trainable))):
            raise TypeError("params holds integers, which have no gradient. Make them floats, or close over them.")
        on_one = data is None or jax.local_device_count() == 1 or jax.config.values["jax_default_device"] is not None
        self.mesh = None if on_one else Mesh(np.array(jax.local_devices()), "rows")
        self.everywhere = None if self.mesh is None else NamedSharding(self.mesh, PartitionSpec())
        self.start, self.chunk = (jax.jit(f, out_shardings=self.everywhere) for f in (self._start, self._chunk))

    def call(self, model: PyTree, batch: PyTree, key: Array, train: bool) -> Any:
        """`terms` on a batch, with those of the keywords `key` and `train` that it names."""
        args, signature = (model, batch) if self.has_data else (model,), inspect.signature(self.terms)
        named = {"key", "train"} & (signature.parameters.keys() - signature.bind_partial(*args).arguments)
        return self.terms(*args, **{name: jax.random.fold_in(key, 1) if name == "key" else train for name in named})

    def train(self, duals: PyTree, bar: tqdm) -> tuple[Run, History, str]:
        """The last finite state, the history, and why the run stopped early, if it did."""
        run, arrays, key = jax.device_put((self.start(*self.parts[:2], duals), self.arrays, self.key), self.everywhere)
        shuffled, length, chunks, stopped = self._shuffled(), RECORDS * self.interval, [], ""
        try:
            for first in range(0, self.steps, length):
                rows = (
                    np.fromiter(shuffled, (np.int32, self.batch_size), length) if self.batch_size < self.rows else None
                )
                following, records, is_finite = self.chunk(run, arrays, rows, key, first)
                needed = math.ceil((self.steps - first) / self.interval)
                chunks.append({name: np.asarray(column)[:needed] for name, column in records.items()})
                if not is_finite:
                    stopped = "diverged"
                    break
                run = following
                bar.set_postfix_str(_status(chunks[-1]), refresh=False)
                bar.update(min(length, self.steps - first))
            if not self.rows_at_once:  # The memory that a step takes shows how many rows can be evaluated together.
                memory: Any = self.chunk.lower(run, arrays, rows, key, 0).compile().memory_analysis()
                self.rows_at_once = self.batch_size * max(1, MEMORY // (memory.temp_size_in_bytes + 1))
        except KeyboardInterrupt:
            stopped = "interrupted"
        for _, state in nodes(run.opt_state, optax.contrib.ScheduleFreeState):  # Its model is an average of its steps.
            run = run._replace(trainable=optax.contrib.schedule_free_eval_params(state, run.trainable))
        history = jax.tree.map(lambda *parts: np.concatenate(parts), *chunks) if chunks else {}
        return run if self.mesh is None else jax.device_put(jax.device_get(run)), history, stopped

    def _shuffled(self) -> Iterator[np.ndarray]:
        """The row numbers of each minibatch, without end. Each epoch leaves out the rows that do not fill a batch."""
        random = np.random.default_rng(np.asarray(jax.random.key_data(self.key)))
        while True:
            order = random.permutation(self.rows)
            yield from order[: self.rows - self.rows % self.batch_size].reshape(-1, self.batch_size)

    def _start(self, trainable: PyTree, model_state: PyTree, duals: PyTree) -> Run:
        optimizer = constrained(self.optimizer, self.terms, duals) if self.needs_objective else self.optimizer
        opt_state = optimizer.init(_trees.copy(trainable))
        return _trees.copy(Run(trainable, model_state, opt_state, opt_state.duals if self.needs_objective else duals))

    def _chunk(self, run: Run, arrays: PyTree, rows: Array | None, key: Array, first: Array) -> tuple[Run, dict, Array]:
        """The steps from `first` on. The last chunk stops early, so that it needs no program of its own."""

        def step(number: Array, carry: tuple[Run, Array]) -> tuple[Run, Array]:
            batch = arrays if rows is None else jax.tree.map(lambda x: x[self._shard(rows[number - first])], arrays)
            run, loss = self._step(carry[0], batch, key if self.searches else jax.random.fold_in(key, number), number)
            return run, carry[1] + loss

        def record(run: Run, start: Array) -> tuple[Run, dict[str, Array]]:
            stop = jnp.minimum(start + self.interval, self.steps)
            run, total = lax.fori_loop(start, stop, step, (run, jnp.zeros(())))
            found = {name: x for states in states_of(run.duals, run.opt_state) for name, x in metrics(states).items()}
            return run, found | {"step": stop, "loss": total / jnp.maximum(stop - start, 1).astype(total.dtype)}

        run, records = lax.scan(record, run, first + self.interval * jnp.arange(RECORDS))
        return run, records, _trees.all_finite(run.trainable)

    def _step(self, run: Run, batch: PyTree, key: Array, number: Array) -> tuple[Run, Array]:
        model = self.parts.merge(run.trainable, run.model_state)
        batch = self._shard(self.draw(model, jax.random.fold_in(key, 0), number) if self.draw else batch)

        def terms(model: PyTree) -> Any:
            return self.call(model, batch, key, train=True)

        def terms_at(trainable: PyTree) -> tuple[Array, PyTree]:
            return with_plain_loss(*terms(self.parts.merge(trainable, run.model_state)))

        if self.needs_objective:  # This optimizer evaluates the objective, to which `constrained` adds the penalty.
            terms(model)  # This advances the model's state. If it has none, XLA drops the call.
            loss, grads = _loss_and_gradient(lambda at: terms_at(at)[0], run)
            extra = {"value": loss, "grad": grads, "value_fn": lambda at: terms_at(at)[0]}
            optimizer = constrained(self.optimizer, lambda at: terms_at(at)[1], run.duals)
            updates, opt_state = optimizer.update(grads, run.opt_state, run.trainable, **extra)
            duals = opt_state.duals
        else:
            loss, grads, duals = value_and_grad(terms)(model, run.duals, num_examples=self.batch_size)
            updates, opt_state = self.optimizer.update(optax.tree.conj(grads), run.opt_state, run.trainable)
        return Run(optax.apply_updates(run.trainable, updates), _models.split(model).state, opt_state, duals), loss

    def _shard(self, batch: PyTree) -> PyTree:
        """Ask the compiler to split the first axis over the devices. That changes no result but for rounding."""
        rows = None if self.mesh is None else NamedSharding(self.mesh, PartitionSpec("rows"))
        return jax.tree.map(lambda x: lax.with_sharding_constraint(x, rows) if rows and jnp.ndim(x) else x, batch)


def _loss_and_gradient(loss_at: Callable[[PyTree], Array], run: Run) -> tuple[Array, PyTree]:
    """L-BFGS's last search ended here and kept both, unless the model's state has moved since or they are complex."""
    is_kept = nodes(run.opt_state, optax.ScaleByZoomLinesearchState) and not jax.tree.leaves(run.model_state)
    if is_kept and not any(map(jnp.iscomplexobj, jax.tree.leaves(run.trainable))):
        return optax.value_and_grad_from_state(loss_at)(run.trainable, state=run.opt_state)
    return optax.tree.conj(jax.value_and_grad(loss_at)(run.trainable))


def with_plain_loss(loss: Any, values: PyTree) -> tuple[Array, PyTree]:
    """What `terms` returned, with a loss that is a `Measurement` made into a number with its surrogate's gradient."""
    measured = checked("The loss", loss, ())
    return differentiable(measured.value, measured.surrogate), values


def states_of(duals: PyTree, opt_state: optax.OptState) -> list[PyTree]:
    """What `metrics` and `report` are called on: the duals if there are any, and the state of any projection."""
    return [duals] * bool(jax.tree.leaves(duals)) + [state for _, state in nodes(opt_state, ProjectionState)]


def _status(records: History) -> str:
    """The chunk's mean loss, and the mean value of the constraint that is furthest outside its bound."""
    names = [key.removesuffix("/violation") for key in records if key.endswith("/violation")]
    worst = sorted(names, key=lambda name: records[f"{name}/violation"].mean())[-1:]
    return f"loss {records['loss'].mean():.4g}" + "".join(f", {n} {records[f'{n}/value'].mean():.4g}" for n in worst)


def count(name: str, given: Any) -> int:
    if not isinstance(given, int | np.integer) or given < 1:
        raise ValueError(f"{name} must be a positive integer, but got {given!r}.")
    return int(given)


def columns_of(data: PyTree) -> dict[str, list[Any]]:
    """The names of the columns of each DataFrame in `data`, by its path."""
    leaves = jax.tree.leaves_with_path(data)
    return {jax.tree_util.keystr(path): list(leaf.columns) for path, leaf in leaves if hasattr(leaf, "columns")}


def as_arrays(name: str, data: PyTree) -> PyTree:
    """`data` with each pandas column or frame as a NumPy array, checked to hold numbers with a common first axis."""

    def convert(path: tuple[Any, ...], leaf: Any) -> Any:
        array = leaf if isinstance(leaf, Array) else np.asarray(leaf)
        if isinstance(array, Array) or array.dtype.kind not in "OSUTMm":
            return array
        if not all(issubclass(kind, int | float | np.number | np.bool_) for kind in set(map(type, array.flat))):
            raise TypeError(
                f"{name}{jax.tree_util.keystr(path)} holds strings or other objects, which compiled code cannot read. "
                "Encode groups with alx.rates.categorical, labels as `column == '>50K'`, and features as numbers."
            )
        return array.astype(float)  # A frame with columns of both bools and floats.

    arrays = jax.tree.map_with_path(convert, data)
    rows = sorted({len(array) if array.ndim else 0 for array in jax.tree.leaves(arrays)})
    if data is not None and (len(rows) != 1 or not rows[0]):
        raise ValueError(f"{name} must hold arrays of one length, but has {rows}. Convert any list with np.asarray.")
    return arrays
