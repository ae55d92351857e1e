"""A classifier's rates, and the gaps between groups. A rate is the share of one event among the rows of another."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, Literal, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from alx import _checks
from alx.measurement.measurement import Measurement, fits, statistics_of, with_statistics
from alx.measurement.statistics import Statistics, merge
from alx.rates import means
from alx.rates.means import Categorical, Column, RowOptions, Scores

NEAR = 1 / 8  # A logit within this of the best is about to overtake it: for two classes, a chance of 47 to 53%.
TELLING = 20  # So many scores from 0 to 1, on both sides of a half, are taken to be probabilities.

Event = Literal["any", "predicted", "positive", "negative", "wrong"]  # "predicted" means predicted to be positive.


class Options(RowOptions, total=False):
    positive_class: int | str | None


def positive_rate(logits: ArrayLike, groups: Column | None = None, **options: Unpack[Options]) -> Measurement:
    """The share of rows predicted positive.

    Example:
        >>> alx.rates.positive_rate([2.0, -1.0, 3.0, 1.0], [0, 0, 1, 1]).value.tolist()
        [0.5, 1.0]
    """
    return _rate("predicted", "any", logits, {}, groups, **options)


def error_rate(
    logits: ArrayLike, labels: Column, groups: Column | None = None, **options: Unpack[Options]
) -> Measurement:
    """The share of rows predicted wrongly. For the error in each class, pass `groups=labels`.

    Example:
        >>> logits, labels = [[2.0, 0.0, 0.0], [0.0, 1.0, 3.0], [0.0, 0.0, 1.0]], [0, 1, 2]
        >>> alx.rates.error_rate(logits, labels, groups=labels).value.tolist()
        [0.0, 1.0, 0.0]
    """
    return _rate("wrong", "any", logits, {"labels": labels}, groups, **options)


def churn(logits: ArrayLike, earlier: Column, groups: Column | None = None, **options: Unpack[Options]) -> Measurement:
    """The share of rows whose prediction is not the class that an earlier model predicted.

    `earlier` holds classes, as labels do: that model's `logits > 0`, or its `logits.argmax(-1)`.

    Example:
        >>> alx.rates.churn([2.0, -1.0, 3.0, 1.0], [True, True, True, True]).value.tolist()
        0.25
    """
    return _rate("wrong", "any", logits, {"earlier": earlier}, groups, **options)


def true_positive_rate(
    logits: ArrayLike, labels: Column, groups: Column | None = None, **options: Unpack[Options]
) -> Measurement:
    """The share of positive rows predicted positive. `recall` is another name for it.

    Example:
        >>> alx.rates.true_positive_rate([2.0, -1.0, 3.0, 1.0], [1, 1, 0, 0]).value.tolist()
        0.5
    """
    return _rate("predicted", "positive", logits, {"labels": labels}, groups, **options)


recall = true_positive_rate


def false_positive_rate(
    logits: ArrayLike, labels: Column, groups: Column | None = None, **options: Unpack[Options]
) -> Measurement:
    """The share of negative rows predicted positive.

    Example:
        >>> alx.rates.false_positive_rate([2.0, -1.0, 3.0, 1.0], [1, 0, 1, 0]).value.tolist()
        0.5
    """
    return _rate("predicted", "negative", logits, {"labels": labels}, groups, **options)


def precision(
    logits: ArrayLike, labels: Column, groups: Column | None = None, **options: Unpack[Options]
) -> Measurement:
    """The share of positive predictions that are right. It is absent from a batch with none.

    Example:
        >>> alx.rates.precision([2.0, -1.0, 3.0], [1, 1, 0]).value.tolist()
        0.5
    """
    return _rate("positive", "predicted", logits, {"labels": labels}, groups, **options)


def _rate(
    event: Event,
    among: Event,
    logits: Any,
    truth: dict[str, Any],
    groups: Any,
    *,
    positive_class: int | str | None = None,
    **options: Unpack[RowOptions],
) -> Measurement:
    """The share of `event` among the rows of another. `truth` holds any labels, under their name for errors."""
    logits = _logits(logits)
    classes = max(logits.shape[1], 2)
    if truth and groups is not None and options.get("names") is None and not means.is_categorical(groups):
        if any(groups is given for given in truth.values()):
            options["names"] = [f"class {i}" for i in range(options.get("num_groups") or classes)]
        elif classes > 2 and options.get("num_groups") is None and _checks.is_traced(groups):
            raise ValueError(
                f"groups is traced, so it may hold two groups or the {classes} classes. "
                "Say how many groups there are, with num_groups= or names=."
            )
    batch = means.rows(len(logits), groups, **options)
    labels, valid = np.zeros(len(logits), logits.dtype), np.True_
    for name, given in truth.items():
        if isinstance(given, Categorical) or means.holds_text(given):
            given, positive_class = _named_classes(name, given, logits.shape[1], positive_class, batch.present)
        labels, valid = means.whole_numbers(name, given, classes, batch.present)
    if isinstance(positive_class, str) and logits.shape[1] == 1:
        positive_class = 1  # A single logit above 0 predicts the class that was named.
    if positive_class is None and classes > 2 and event != "wrong":
        raise ValueError(f"logits has {classes} classes. Say which is the positive one, with positive_class=.")
    if positive_class not in (None, *range(classes)):
        raise ValueError(f"positive_class must be from 0 to {classes - 1}, or name a label, but is {positive_class!r}.")
    scores, is_finite, predicted = _scores(event, among, positive_class, logits, labels, batch.present)
    count = _logit_count(lax.stop_gradient(logits)[:, 0], batch.present) if logits.shape[1] == 1 else None
    return means.measured(batch, scores, valid & is_finite, predicted=predicted, logit_count=count)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _scores(
    event: Event, among: Event, positive_class: int | None, logits: Array, labels: Array, present: Array
) -> tuple[list[Scores], Array, Array]:
    """The hard, soft and sharp scores; whether each row's logits are sound; and the count of each predicted class."""
    logits, chosen = jnp.where(present[:, None], logits, 0), 1 if positive_class is None else positive_class

    def scores_of(chances: Array) -> Scores:
        predicted, positive = chances[:, chosen], labels == chosen
        is_label = labels[:, None] == jnp.arange(chances.shape[1], dtype=labels.dtype)[None]
        wrong = jnp.where(is_label, 0, chances).sum(1)
        if positive_class is not None:  # The other classes count as one.
            wrong = jnp.where(positive, 1 - predicted, predicted)
        events = {"any": 1.0, "predicted": predicted, "positive": positive, "negative": ~positive, "wrong": wrong}
        return Scores(events[event], events[among])

    hard, soft, sharp = _chances(logits)
    return [*map(scores_of, (hard, soft, sharp))], jnp.isfinite(logits.max(1)), hard.sum(0, where=present[:, None])


def _named_classes(name: str, given: Any, columns: int, positive: Any, present: Any) -> tuple[Any, Any]:
    """The number of each row's class, and that of the positive class."""
    labels = means.encoded(name, given, None, present)
    if columns == 1:
        if not isinstance(positive, str) or len({*labels.names, positive}) > 2:
            raise ValueError(
                f"{name} holds {labels.names}, but one logit tells two classes apart. "
                f"Name the one that a logit above 0 predicts with positive_class=, which is {positive!r}."
            )
        return labels.codes == (*labels.names, positive).index(positive), 1
    if len(labels.names) != columns:
        raise ValueError(
            f"{name} holds {labels.names}, but logits has {columns} classes. "
            "Give the classes in the order of the logits, with alx.rates.categorical(labels, names)."
        )
    return labels.codes, labels.names.index(positive) if positive in labels.names else positive


def _logit_count(logits: Array, present: Any) -> Array:
    """How many logits are strictly between 0 and 1, or ∞ if any is beyond. Plain probabilities are refused."""
    regions = (logits > 0) & (logits < 0.5), (logits >= 0.5) & (logits < 1), (logits < 0) | (logits > 1)
    low, high, beyond = ((region & present).sum(dtype=logits.dtype) for region in regions)
    if not _checks.is_traced(beyond) and not beyond and low and high and low + high >= TELLING:
        raise ValueError("logits lie from 0 to 1, as probabilities do. Pass the scores before the sigmoid.")
    return jnp.where(beyond > 0, jnp.inf, low + high)


def _logits(given: Any) -> Array:
    if getattr(given, "dtype", None) == np.bool_:
        raise TypeError("logits holds bools. Pass the model's real-valued scores, before any sigmoid or threshold.")
    logits = _checks.floats("logits", given)
    if logits.ndim not in (1, 2):
        raise ValueError(
            f"logits must have shape (n,) or (n, classes), but has {logits.shape}. Give one row per example."
        )
    return logits[:, None] if logits.ndim == 1 else logits


def _chances(logits: Array) -> tuple[Array, Array, Array]:
    """Each row's hard, soft and sharp chance of being predicted as each class. A class may be at −∞.

    A model trained against the softmax can pile rows just short of the threshold, where that no longer moves as the
    count does. The sharp chance sees mostly the rows that are about to change sides. Its tails fall only as 1/logit,
    so a small group, which may have no such row, still has a gradient.
    """
    if logits.shape[1] == 1:
        logits = jnp.concatenate([jnp.zeros_like(logits), logits], 1)
    best = logits.argmax(1)
    hard = best[:, None] == jnp.arange(logits.shape[1], dtype=best.dtype)[None]
    behind = logits - jnp.where(hard, logits, 0).sum(1, keepdims=True)
    soft, sharp = jax.nn.softmax(logits, 1), jax.nn.softmax(jnp.arcsinh(behind / NEAR), 1)
    return hard.astype(soft.dtype), soft, sharp


class GapOptions(Options, total=False):
    ratio: float | None
    overall: bool


def gaps(rates: Measurement, *, ratio: float | None = None, overall: bool = False) -> Measurement:
    """The gaps between the groups of any rate, or of `alx.mean`. The result's `names` say which is which.

    By default there is one for each pair i < j, rate[j] − rate[i], in the order (0, 1), (0, 2), …, (1, 2), …
    For two groups that is a scalar. Bound them on both sides, with `between`.

    Args:
        rates: A rate with `groups`.
        ratio: Give ratio·rate[i] − rate[j] for each ordered pair (0, 1), (0, 2), …, (1, 0), … Held with
            `at_most(0)`, no group's rate is below this share of another's; 0.8 is the four-fifths rule.
        overall: Pair each group with all rows together, not with each other group: rate[i] − overall. With
            `ratio`, first ratio·overall − rate[i] for each group, and then ratio·rate[i] − overall.

    Example:
        >>> errors = alx.rates.error_rate([2.0, -1.0, 3.0, 1.0], [1, 0, 1, 0], [0, 0, 1, 1], names=["young", "old"])
        >>> gap = alx.rates.gaps(errors, overall=True)
        >>> dict(zip(gap.names, gap.value.tolist()))
        {'young - overall': -0.25, 'old - overall': 0.25}

    References:
        Agarwal et al., "A reductions approach to fair classification", 2018, for gaps to the overall rate.
        Feldman et al., "Certifying and removing disparate impact", 2015, for the four-fifths rule.
    """
    shape = jnp.shape(rates.value) if isinstance(rates, Measurement) else None
    if shape == ():
        raise ValueError("groups is None, but a gap needs each row's group.")
    if shape is None or len(shape) > 1 or rates.edited or rates.tally is None or not fits(rates.tally, shape):
        raise ValueError("rates must be what a rate or alx.mean returned, with groups and unchanged.")
    if rates.tally.factor.shape[-2] > 1:
        raise ValueError("rates holds gaps already. Pass the rate of each group.")
    count = shape[0]
    names = [*(rates.names if np.shape(rates.names) == shape else (f"group {i}" for i in range(count))), "overall"]
    pairs, factor = _pairs(count, ratio is not None, overall), 1.0
    prefix = "" if ratio is None else "ratio * " if _checks.is_traced(ratio) else f"{ratio:g} * "
    if ratio is not None:
        factor = _checks.setting("ratio", ratio, above=0)
        factor = _checks.poison(_checks.require(factor <= 1, "ratio", ratio, "at most 1"), factor)
    labels = [f"{prefix}{names[i]} - {names[j]}" for i, j in pairs]
    chosen: Any = 0 if len(pairs) == 1 else slice(None)
    statistics = _paired(statistics_of(rates), np.array(pairs[chosen]), factor)
    return with_statistics(rates.replace(names=labels[chosen]), statistics)


def _pairs(count: int, ordered: bool, overall: bool) -> list[tuple[int, int]]:
    """Which rate is added and which is subtracted. Number `count` is the overall rate."""
    if overall:
        return [(count, i) for i in range(count) if ordered] + [(i, count) for i in range(count)]
    if ordered:
        return [(i, j) for i, j in itertools.permutations(range(count), 2)]
    return [(j, i) for i, j in itertools.combinations(range(count), 2)]


@jax.jit
def _paired(by_group: Statistics, pairs: Array, factor: Array) -> Statistics:
    """The statistics of factor·rate[i] − rate[j], for each pair (i, j)."""
    overall = merge(by_group, 0)
    last = jnp.full_like(overall.factor, len(by_group.groups) - 1)
    overall = overall.replace(moments=overall.moments._replace(group=last))
    paired = jax.tree.map(lambda *parts: jnp.concatenate(parts)[pairs, 0], by_group, overall)
    signs = jnp.array([[factor], [-1]], paired.factor.dtype, ndmin=paired.factor.ndim)
    return paired.replace(factor=paired.factor * signs)


def _gaps_in(rate: Callable, *data: Any, ratio: float | None = None, overall: bool = False, **rest: Any) -> Measurement:
    return gaps(rate(*data, **rest), ratio=ratio, overall=overall)


def demographic_parity(logits: ArrayLike, groups: Column, **options: Unpack[GapOptions]) -> Measurement:
    """The `gaps` in positive rate. For two groups, group 1's less group 0's.

    Example:
        >>> alx.rates.demographic_parity([2.0, -1.0, 3.0, 1.0], [0, 0, 1, 1]).value.tolist()
        0.5

    References:
        Dwork et al., "Fairness through awareness", 2012, where it is called statistical parity.
    """
    return _gaps_in(positive_rate, logits, groups, **options)


def equal_opportunity(logits: ArrayLike, labels: Column, groups: Column, **options: Unpack[GapOptions]) -> Measurement:
    """The `gaps` in true positive rate.

    Example:
        >>> alx.rates.equal_opportunity([2.0, -1.0, 3.0, 1.0], [1, 1, 1, 0], [0, 0, 1, 1]).value.tolist()
        0.5

    References:
        Hardt, Price and Srebro, "Equality of opportunity in supervised learning", 2016.
    """
    return _gaps_in(true_positive_rate, logits, labels, groups, **options)


def equalized_odds(logits: ArrayLike, labels: Column, groups: Column, **options: Unpack[GapOptions]) -> Measurement:
    """The `gaps` in true and in false positive rate, on a first axis of 2.

    Example:
        >>> alx.rates.equalized_odds([2.0, -1.0, 3.0, 1.0], [1, 0, 1, 0], [0, 0, 1, 1]).value.tolist()
        [0.0, 1.0]

    References:
        Hardt, Price and Srebro, "Equality of opportunity in supervised learning", 2016.
    """
    true, false = (_gaps_in(rate, logits, labels, groups, **options) for rate in (recall, false_positive_rate))
    names = [np.char.add(f"{kind} positives: ", true.names).tolist() for kind in ("true", "false")]
    statistics = jax.tree.map(lambda *both: jnp.stack(both), true.tally, false.tally)
    return with_statistics(true.replace(names=names), statistics)
