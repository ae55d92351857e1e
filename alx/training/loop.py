"""The training loop of `fit`: one compiled chunk of steps, called until the run ends."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from tqdm import tqdm

from alx import _models, _trees, _wrappers
from alx._trees import PyTree
from alx.diagnostics.scalars import metrics
from alx.measurement.measurement import checked
from alx.multipliers.gradients import value_and_grad
from alx.multipliers.penalty import differentiable
from alx.training.data import Data
from alx.wrappers.constrained import constrained

RECORDS = 10  # Entries of the history in each chunk. One is made every 1 to 10 steps.
MEMORY = 2**30  # Bytes of temporaries that one evaluation of the trained model may need.
NEEDS_OBJECTIVE = (*_wrappers.LINE_SEARCHES, optax.contrib.ReduceLROnPlateauState, optax.contrib.MomoState)
DIVERGED, INTERRUPTED = "diverged", "interrupted"

History = dict[str, np.ndarray]


class Run(NamedTuple):
    """All that a step changes."""

    trainable: PyTree
    model_state: PyTree
    opt_state: optax.OptState
    duals: PyTree


class Loop:
    """Trains copies of one model. The bounds, the method's settings and the data are arguments of the chunk."""

    def __init__(self, data: Data, params: PyTree, optimizer: optax.GradientTransformation) -> None:
        self.data, self.steps, self.interval = data, data.steps, min(math.ceil(data.steps / 300), 10)
        self.parts, self.optimizer = _models.split(params), _wrappers.inner_optimizer(optimizer)
        if not all(map(_trees.is_inexact, jax.tree.leaves(self.parts.trainable))):
            raise TypeError("params holds integers, which have no gradient. Make them floats, or close over them.")
        opt_state = jax.eval_shape(self.optimizer.init, self.parts.trainable)
        self.needs_objective = bool(_trees.nodes(opt_state, NEEDS_OBJECTIVE))
        self.searches = bool(_trees.nodes(opt_state, _wrappers.LINE_SEARCHES))
        if self.searches and (data.draw or data.batch_size < data.rows):
            raise ValueError("A line search needs the same data at every step. Pass arrays as data, and no batch_size.")
        on_one = jax.config.jax_default_device is not None or (data.arrays is None and not data.draw)
        self.mesh = None if on_one or jax.local_device_count() == 1 else Mesh(np.array(jax.local_devices()), "rows")
        everywhere = None if self.mesh is None else NamedSharding(self.mesh, PartitionSpec())
        self.arrays = jax.device_put(data.arrays, everywhere)
        self.start, self.chunk = (jax.jit(f, out_shardings=everywhere) for f in (self._start, self._chunk))

    def train(self, duals: PyTree, bar: tqdm) -> tuple[Run, History, str]:
        """The last sound state, its history, and why the run stopped early, if it did."""
        run, chunks, stopped = self.start(self.parts.trainable, self.parts.state, duals), [], ""
        shuffled, length = self.data.shuffled(), RECORDS * self.interval
        try:
            for first in range(0, self.steps, length):
                rows = (
                    np.stack([*itertools.islice(shuffled, length)]) if self.data.batch_size < self.data.rows else None
                )
                self.arguments = run, self.arrays, rows, first
                following, records, is_finite = self.chunk(*self.arguments)
                needed = math.ceil((self.steps - first) / self.interval)
                records = {name: np.asarray(x)[:needed] for name, x in records.items()}
                chunks.append(records)
                if not is_finite:
                    stopped = DIVERGED
                    break
                run = following
                bar.set_postfix_str(_status(records), refresh=False)
                bar.update(min(length, self.steps - first))
        except KeyboardInterrupt:
            stopped = INTERRUPTED
        history = jax.tree.map(lambda *parts: np.concatenate(parts), *chunks) if chunks else {}
        return jax.device_put(jax.device_get(run)) if self.mesh else run, history, stopped

    @functools.cached_property
    def rows_at_once(self) -> int:
        """How many rows can be evaluated together, judging by the memory that a training step takes."""
        memory: Any = self.chunk.lower(*self.arguments).compile().memory_analysis()
        return self.data.batch_size * max(1, MEMORY // (memory.temp_size_in_bytes + 1))

    def _start(self, trainable: PyTree, model_state: PyTree, duals: PyTree) -> Run:
        optimizer = constrained(self.optimizer, _unused, duals) if self.needs_objective else self.optimizer
        return _trees.copy(Run(trainable, model_state, optimizer.init(_trees.copy(trainable)), duals))

    def _chunk(self, run: Run, arrays: PyTree, rows: Array | None, first: Array) -> tuple[Run, dict[str, Array], Array]:
        """The steps from `first` on. The last chunk stops early, so that it needs no program of its own."""

        def step(number: Array, carry: tuple[Run, Array]) -> tuple[Run, Array]:
            run, total = carry
            batch = arrays if rows is None else jax.tree.map(lambda x: x[self._split(rows[number - first])], arrays)
            run, loss = self._step(run, batch, number)
            return run, total + loss

        def record(run: Run, start: Array) -> tuple[Run, dict[str, Array]]:
            stop = jnp.minimum(start + self.interval, self.steps)
            run, total = lax.fori_loop(start, stop, step, (run, jnp.zeros(())))
            mean_loss = total / jnp.maximum(stop - start, 1).astype(total.dtype)
            return run, {"step": stop, "loss": mean_loss} | metrics(run.duals)

        run, records = lax.scan(record, run, first + self.interval * jnp.arange(RECORDS))
        return run, records, _trees.all_finite(run.trainable)

    def _step(self, run: Run, batch: PyTree, number: Array) -> tuple[Run, Array]:
        model = self.parts.merge(run.trainable, run.model_state)
        if self.data.draw:
            batch = self.data.draw(model, self.data.keys(number)[0], number)
        batch = self._split(batch)

        def terms(model: PyTree) -> Any:
            return self.data.call(model, batch, 0 if self.searches else number, train=True)

        if self.needs_objective:
            loss, updates, opt_state = self._update_by_objective(run, model, terms)
            duals = opt_state.duals
        else:
            loss, grads, duals = value_and_grad(terms)(model, run.duals, num_examples=self.data.batch_size)
            updates, opt_state = self.optimizer.update(optax.tree.conj(grads), run.opt_state, run.trainable)
        return Run(optax.apply_updates(run.trainable, updates), _models.split(model).state, opt_state, duals), loss

    def _update_by_objective(
        self, run: Run, model: PyTree, terms: Callable[[PyTree], Any]
    ) -> tuple[Array, PyTree, Any]:
        """The step of an optimizer that evaluates the objective, as L-BFGS does. `constrained` adds the penalty."""

        def terms_at(trainable: PyTree) -> Any:
            return terms(self.parts.merge(trainable, run.model_state))

        def loss_at(trainable: PyTree) -> Array:
            loss = checked("The loss", terms_at(trainable)[0], ())
            return differentiable(loss.value, loss.surrogate)

        terms(model)  # This updates the model's state. If there is none, XLA drops the call.
        loss, grads = jax.value_and_grad(loss_at)(run.trainable)
        optimizer, grads = constrained(self.optimizer, lambda at: terms_at(at)[1], run.duals), optax.tree.conj(grads)
        extra = {"value": loss, "grad": grads, "value_fn": loss_at, "num_examples": self.data.batch_size}
        return loss, *optimizer.update(grads, run.opt_state, run.trainable, **extra)

    def _split(self, batch: PyTree) -> PyTree:
        """Ask the compiler to split the first axis over the devices. That changes no result but for rounding."""
        if self.mesh is None:
            return batch
        by_rows = NamedSharding(self.mesh, PartitionSpec("rows"))
        return jax.tree.map(lambda x: lax.with_sharding_constraint(x, by_rows) if jnp.ndim(x) else x, batch)


def _unused(trainable: PyTree) -> None:
    """The constraint function for `constrained`'s `init`, which does not call it."""


def _status(records: History) -> str:
    """The chunk's mean loss, and the mean value of the constraint that is furthest outside its bound."""
    names = [key.removesuffix("/violation") for key in records if key.endswith("/violation")]
    worst = max(names, key=lambda name: records[f"{name}/violation"].mean())
    return f"loss {records['loss'].mean():.4g}, {worst} {records[f'{worst}/value'].mean():.4g}"
