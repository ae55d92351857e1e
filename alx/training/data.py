"""The three forms of `fit`'s data, and how `terms` is called on each."""

import inspect
import operator
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from alx._trees import PyTree, name_of

DRAWS = 32  # The samples on which a model is finished and judged, when the data is drawn at random.


class Data:
    """`terms`, with what it is called on: nothing, rows of `arrays`, or what the function `draw` returns."""

    def __init__(
        self, terms: Callable[..., Any], data: PyTree, steps: int, batch_size: int | None, key: Array | int | None
    ) -> None:
        self.terms, self.signature, self.steps = terms, inspect.signature(terms), count("steps", steps)
        self.draw = data if callable(data) else None
        self.arrays = None if data is None or self.draw else as_arrays("data", data)
        if batch_size is not None and self.arrays is None:
            raise ValueError("batch_size was given, but data holds no arrays to take batches from. Leave it out.")
        self.rows = 1 if self.arrays is None else len(jax.tree.leaves(self.arrays)[0])
        self.batch_size = self.rows if batch_size is None else min(count("batch_size", batch_size), self.rows)
        self.key = jax.random.key(key or 0) if isinstance(key, int | np.integer | None) else key

    def shuffled(self) -> Iterator[np.ndarray]:
        """The row numbers of each minibatch, without end. Each epoch leaves out the rows that do not fill a batch."""
        random = np.random.default_rng(np.asarray(jax.random.key_data(self.key)))
        while True:
            order = random.permutation(self.rows).astype(np.int32)
            yield from order[: self.rows - self.rows % self.batch_size].reshape(-1, self.batch_size)

    def keys(self, number: Array | int) -> Array:
        """The keys of one step or sample: one for `draw`, and one for `terms`."""
        return jax.random.split(jax.random.fold_in(self.key, number))

    def call(self, params: PyTree, batch: PyTree, number: Array | int, train: bool) -> Any:
        """`terms` on a batch, with those of the keywords `key` and `train` that it names."""
        args = (params,) if batch is None else (params, batch)
        named = self.signature.parameters.keys() - self.signature.bind_partial(*args).arguments
        return self.terms(*args, **{n: self.keys(number)[1] if n == "key" else train for n in named & {"key", "train"}})

    def on_rows(self, params: PyTree, batch: PyTree) -> Any:
        return self.call(params, batch, self.steps, train=False)

    def on_sample(self, params: PyTree, numbers: Array) -> Any:
        """A sample is drawn again at each `params` from the same key, so that a rollout follows the model."""
        batch = self.draw(params, self.keys(numbers[0])[0], jnp.int32(self.steps - 1)) if self.draw else None
        return self.call(params, lax.stop_gradient(batch), numbers[0], train=False)

    def final(self, rows_at_once: int) -> tuple[Callable[[PyTree, PyTree], Any], list[PyTree]]:
        """The function of (params, batch) and the batches by which a trained model is finished and judged."""
        if self.arrays is not None:
            return self.on_rows, pieces(self.arrays, rows_at_once)
        samples = DRAWS if self.draw or "key" in self.signature.parameters else 1
        return self.on_sample, list(self.steps + np.arange(samples, dtype=np.int32)[:, None])


def pieces(arrays: PyTree, size: int) -> list[PyTree]:
    starts = range(0, len(jax.tree.leaves(arrays)[0]), size)
    return [jax.tree.map(operator.itemgetter(slice(start, start + size)), arrays) for start in starts]


def count(name: str, given: Any) -> int:
    if not isinstance(given, int | np.integer) or given < 1:
        raise ValueError(f"{name} must be a positive integer, but got {given!r}.")
    return int(given)


def as_arrays(name: str, data: PyTree) -> PyTree:
    """`data` with each pandas column or frame as a NumPy array, checked to hold numbers with a common first axis."""

    def convert(path: tuple[Any, ...], leaf: Any) -> Any:
        array, where = (
            leaf if isinstance(leaf, Array) else np.asarray(leaf),
            f"{name}[{name_of(path)}]" if path else name,
        )
        if not array.ndim:
            raise TypeError(
                f"{where} is a {type(leaf).__name__}, but must be an array with one entry per row. Convert a list "
                "with np.asarray, join the batches of a loader, and let terms close over any setting."
            )
        if isinstance(array, Array) or array.dtype.kind not in "OSUTMm":
            return array
        if not all(issubclass(kind, int | float | np.number | np.bool_) for kind in set(map(type, array.flat))):
            raise TypeError(
                f"{where} holds strings, dates or missing values, which compiled code cannot read. Encode it as "
                "numbers: labels as `column == '>50K'`, groups as `codes, names = pd.factorize(column)` with names= "
                "given to the rate, and features with `pd.get_dummies`."
            )
        return array.astype(float)  # A frame with columns of both bools and floats.

    arrays = jax.tree.map_with_path(convert, data)
    rows = [len(array) for array in jax.tree.leaves(arrays)]
    if len(set(rows)) != 1 or not rows[0]:
        raise ValueError(
            f"{name} must hold arrays with the same, nonzero number of rows, but their lengths are {rows}."
        )
    return arrays
