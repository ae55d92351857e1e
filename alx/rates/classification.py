"""The rates of a classifier. Each is the share of one event among the rows of another."""

import operator
from collections.abc import Callable
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from alx import _checks
from alx.measurement.measurement import Measurement
from alx.rates.means import Scores, measured
from alx.rates.rows import Categorical, Column, RowOptions, encoded, holds_text, is_categorical, rows, whole_numbers

NEAR = 1 / 8  # A logit within this of the best is about to overtake it: for two classes, a chance of 47 to 53%.
TELLING = 20  # So many scores from 0 to 1, on both sides of a half, are taken to be probabilities.


class Options(RowOptions, total=False):
    positive_class: int | str | None


def positive_rate(logits: ArrayLike, groups: Column | None = None, **options: Unpack[Options]) -> Measurement:
    """The share of rows predicted positive.

    Example:
        >>> alx.rates.positive_rate([2.0, -1.0, 3.0, 1.0], [0, 0, 1, 1]).value.tolist()
        [0.5, 1.0]
    """
    return _rate(lambda e: Scores(e.predicted), logits, {}, groups, **options)


def error_rate(
    logits: ArrayLike, labels: Column, groups: Column | None = None, **options: Unpack[Options]
) -> Measurement:
    """The share of rows predicted wrongly. For the error in each class, pass `groups=labels`.

    Example:
        >>> logits, labels = [[2.0, 0.0, 0.0], [0.0, 1.0, 3.0], [0.0, 0.0, 1.0]], [0, 1, 2]
        >>> alx.rates.error_rate(logits, labels, groups=labels).value.tolist()
        [0.0, 1.0, 0.0]
    """
    return _rate(lambda e: Scores(e.wrong), logits, {"labels": labels}, groups, **options)


def churn(logits: ArrayLike, earlier: Column, groups: Column | None = None, **options: Unpack[Options]) -> Measurement:
    """The share of rows whose prediction is not the class that an earlier model predicted.

    `earlier` holds classes, as labels do: that model's `logits > 0`, or its `logits.argmax(-1)`.

    Example:
        >>> alx.rates.churn([2.0, -1.0, 3.0, 1.0], [True, True, True, True]).value.tolist()
        0.25
    """
    return _rate(lambda e: Scores(e.wrong), logits, {"earlier": earlier}, groups, **options)


def true_positive_rate(
    logits: ArrayLike, labels: Column, groups: Column | None = None, **options: Unpack[Options]
) -> Measurement:
    """The share of positive rows predicted positive. `recall` is another name for it.

    Example:
        >>> alx.rates.true_positive_rate([2.0, -1.0, 3.0, 1.0], [1, 1, 0, 0]).value.tolist()
        0.5
    """
    return _rate(lambda e: Scores(e.predicted, e.positive), logits, {"labels": labels}, groups, **options)


recall = true_positive_rate


def false_positive_rate(
    logits: ArrayLike, labels: Column, groups: Column | None = None, **options: Unpack[Options]
) -> Measurement:
    """The share of negative rows predicted positive.

    Example:
        >>> alx.rates.false_positive_rate([2.0, -1.0, 3.0, 1.0], [1, 0, 1, 0]).value.tolist()
        0.5
    """
    return _rate(lambda e: Scores(e.predicted, ~e.positive), logits, {"labels": labels}, groups, **options)


def precision(
    logits: ArrayLike, labels: Column, groups: Column | None = None, **options: Unpack[Options]
) -> Measurement:
    """The share of positive predictions that are right. It is absent from a batch with none.

    Example:
        >>> alx.rates.precision([2.0, -1.0, 3.0], [1, 1, 0]).value.tolist()
        0.5
    """
    return _rate(lambda e: Scores(e.positive, e.predicted), logits, {"labels": labels}, groups, **options)


class _Events:
    """Each row's chance of each event, from its hard or soft chance of being predicted as each class."""

    def __init__(self, chances: Array, labels: Any, positive_class: int | None) -> None:
        self.chances, self.labels, self.chosen = chances, labels, positive_class

    @property
    def positive_class(self) -> int:
        classes = self.chances.shape[1]
        if self.chosen is None and classes > 2:
            raise ValueError(f"logits has {classes} classes. Say which is the positive one, with positive_class=.")
        chosen = 1 if self.chosen is None else operator.index(self.chosen)
        _checks.require(0 <= chosen < classes, "positive_class", chosen, f"from 0 to {classes - 1}")
        return chosen

    @property
    def predicted(self) -> Array:
        return self.chances[:, self.positive_class]

    @property
    def positive(self) -> Any:
        return self.labels == self.positive_class

    @property
    def wrong(self) -> Array:
        if self.chosen is not None:
            return jnp.where(self.positive, 1 - self.predicted, self.predicted)
        classes = np.arange(self.chances.shape[1], dtype=self.labels.dtype)
        return jnp.where(self.labels[:, None] == classes[None], 0, self.chances).sum(1)


def _rate(
    event: Callable[[_Events], Scores],
    logits: Any,
    truth: dict[str, Any],
    groups: Any,
    *,
    positive_class: int | str | None = None,
    **options: Unpack[RowOptions],
) -> Measurement:
    """`truth` holds the labels, if the rate has any, under the name that errors should call them by."""
    logits = _logits(logits)
    classes = max(logits.shape[1], 2)
    if truth and groups is not None and options.get("names") is None and not is_categorical(groups):
        if any(groups is given for given in truth.values()):
            options["names"] = [f"class {i}" for i in range(options.get("num_groups") or classes)]
        elif classes > 2 and options.get("num_groups") is None and _checks.is_traced(groups):
            raise ValueError(
                f"groups is traced, so it may hold two groups or the {classes} classes. "
                "Say how many groups there are, with num_groups= or names=."
            )
    batch = rows(len(logits), groups, **options)
    chances, valid = _predictions(logits, batch.present)
    labels = None
    class_names: tuple[str, ...] = ()
    for name, given in truth.items():
        if isinstance(given, Categorical) or holds_text(given):
            given, class_names = _named_classes(name, given, logits.shape[1], positive_class, batch.present)
        labels, known = whole_numbers(name, given, classes, batch.present)
        valid &= known
    if isinstance(positive_class, str):
        if logits.shape[1] > 1 and positive_class not in class_names:
            raise ValueError(f"positive_class must be a class's number or among {class_names}: {positive_class!r}.")
        positive_class = 1 if logits.shape[1] == 1 else class_names.index(positive_class)
    scores = [event(_Events(each, labels, positive_class)) for each in chances]
    counts = _logit_counts(logits[:, 0], batch.present) if logits.shape[1] == 1 else None
    return measured(batch, scores, valid, predicted=chances[0].sum(0), logit_counts=counts)


def _named_classes(name: str, given: Any, columns: int, positive: Any, present: Any) -> tuple[Any, tuple[str, ...]]:
    """The number of each row's class, and the classes' names. A single logit above 0 predicts the positive class."""
    labels = encoded(name, given, None, present)
    if columns == 1:
        if not isinstance(positive, str) or len({*labels.names, positive}) > 2:
            raise ValueError(
                f"{name} holds {labels.names}, but one logit tells two classes apart. "
                f"Name the one that a logit above 0 predicts with positive_class=, which is {positive!r}."
            )
        return labels.codes == (*labels.names, positive).index(positive), labels.names
    if len(labels.names) != columns:
        raise ValueError(
            f"{name} holds {labels.names}, but logits has {columns} classes. "
            "Give the classes in the order of the logits, with alx.rates.categorical(labels, names)."
        )
    return labels.codes, labels.names


def _logit_counts(logits: Array, present: Any) -> Array:
    """How many logits are strictly between 0 and 1, and how many are beyond. Plain probabilities are refused."""
    regions = (logits > 0) & (logits < 0.5), (logits >= 0.5) & (logits < 1), (logits < 0) | (logits > 1)
    low, high, beyond = ((region & present).sum(dtype=logits.dtype) for region in regions)
    if not _checks.is_traced(beyond) and not beyond and low and high and low + high >= TELLING:
        raise ValueError("logits lie from 0 to 1, as probabilities do. Pass the scores before the sigmoid.")
    return jnp.stack([low + high, beyond])


def _logits(given: Any) -> Array:
    if getattr(given, "dtype", None) == np.bool_:
        raise TypeError("logits holds bools. Pass the model's real-valued scores, before any sigmoid or threshold.")
    logits = _checks.floats("logits", given)
    if logits.ndim not in (1, 2):
        raise ValueError(
            f"logits must have shape (n,) or (n, classes), but has {logits.shape}. Give one row per example."
        )
    return logits[:, None] if logits.ndim == 1 else logits


@jax.jit
def _predictions(logits: Array, present: Array) -> tuple[tuple[Array, Array, Array], Array]:
    """Each row's hard, soft and sharp chance of each class, and whether its logits are sound. A class may be at −∞.

    A model trained against the softmax can pile rows just short of the threshold, where that no longer moves as the
    count does. The sharp chance sees mostly the rows that are about to change sides. Its tails fall only as 1/logit,
    so a small group, which may have no such row, still has a gradient.
    """
    logits = jnp.where(present[:, None], logits, 0)
    valid = jnp.isfinite(logits.max(1))
    if logits.shape[1] == 1:
        logits = jnp.concatenate([jnp.zeros_like(logits), logits], 1)
    best = logits.argmax(1)
    hard = best[:, None] == jnp.arange(logits.shape[1], dtype=best.dtype)[None]
    behind = logits - jnp.where(hard, logits, 0).sum(1, keepdims=True)
    soft, sharp = jax.nn.softmax(logits, 1), jax.nn.softmax(jnp.arcsinh(behind / NEAR), 1)
    return ((hard & present[:, None]).astype(soft.dtype), soft, sharp), valid
