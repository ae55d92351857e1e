"""Classification rates and fairness gaps, as `Measurement`s.

The value of each measurement is the rate of the hard predictions, and drives λ. Its surrogate uses the sigmoid or the
softmax, and gives the gradient. Its weight is that of the rows behind it, so the pooled rate is what is held, and a
group that a batch lacks is left alone. It carries its sufficient statistics, so it can be pooled over replicas and
batches, and `report` can say how uncertain it is.

All the rates share these arguments:

- `logits`: shape (n,) or (n, 1), where above 0 is positive; or (n, k), where the greatest is the class predicted.
- `labels`: each row's class, from 0, as bool, int or float, with shape (n,) or (n, 1); or as a string.
- `groups`: each row's group, from 0, or as a string; or several columns, whose intersections are the groups. With it,
  a rate has one element per group. Strings and several columns enter a jitted function through `categorical`.

And these options, by keyword:

- `num_groups`: by default the number of `names`; or of classes, if `groups` is `labels` itself; or else 2.
- `names`: a name for each group. The measurement's `names` then label its elements.
- `weights`: how much each row counts, at least 0.
- `mask`: false for padding rows, which may hold anything.
- `positive_class`: which class is the positive one, against all the rest. By default 1, if there are only two.
  With string labels it is one of them: a single logit above 0 predicts it, and several are in the labels' sorted order.
- `axis_name`: pool over this replica axis at once. `penalty` does that anyway, so it is needed only to read or
  change the value of the whole batch before then.

The gaps also take the `ratio` and `overall` of `gaps`. A label, group or weight out of range is refused, or if traced
makes the measurement NaN.

References:
    Cotter, Jiang and Sridharan, "Two-player games for efficient non-convex constrained optimization", 2019, for the
    proxy Lagrangian, in which the hard rate updates λ and a surrogate updates the model.
"""

from alx.rates.classification import (
    churn,
    demographic_parity,
    equal_opportunity,
    equalized_odds,
    error_rate,
    false_positive_rate,
    gaps,
    positive_rate,
    precision,
    recall,
    true_positive_rate,
)
from alx.rates.means import Categorical, categorical

__all__ = [
    "Categorical",
    "categorical",
    "churn",
    "demographic_parity",
    "equal_opportunity",
    "equalized_odds",
    "error_rate",
    "false_positive_rate",
    "gaps",
    "positive_rate",
    "precision",
    "recall",
    "true_positive_rate",
]
