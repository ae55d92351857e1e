"""What every method shares in the comparison on Adult: the data, the model class, the gap and the choice of a model.

The model is linear. Its features include the ten groups of race and sex, so a threshold for each group is in the class.
The gap is the greatest distance from a group's rate to the overall rate, on the training set. The rate is that of
positive predictions for parity. For equalised odds it is taken among the positive rows and among the negative rows.
A randomised classifier is judged by its expected rates.
"""

import functools
from typing import NamedTuple

import numpy as np

from examples import adult_data

CRITERIA, GROUP_COUNTS, BOUNDS = ("parity", "equalised odds"), (2, 4, 10), (0.01, 0.02, 0.05)
STEPS, BATCH, RATE = 1000, 512, 0.05  # Every gradient method uses Adam, with a cosine decay from this rate.
ROUNDING = 1e-6  # A gap may be this far over its bound, since fairlearn solves a linear program that ends on it.


@functools.cache
def load():
    return [d._replace(features=np.c_[d.features, np.eye(10, dtype=np.float32)[d.group]]) for d in adult_data.load()]


class Candidate(NamedTuple):
    """A trained model. `seconds` is the CPU time of the one run that made it."""

    gap: float
    accuracy: float
    test_gap: float
    test_accuracy: float
    seconds: float
    setting: str


class Problem(NamedTuple):
    criterion: str
    count: int

    def __str__(self):
        return f"{self.criterion}, {self.count} groups"

    def groups(self, data):
        """Sex; sex and whether white; or sex and race."""
        is_white = data.group // 2 == adult_data.RACES.index("White")
        return {2: data.group % 2, 4: data.group % 2 + 2 * is_white, 10: data.group}[self.count]

    def cells(self, data):
        """A number for each row. Rows with one number share a rate, and each `count` numbers an overall one."""
        return self.groups(data) + self.count * (data.label & (self.criterion == "equalised odds"))

    def gap(self, data, chances):
        """`chances` is each row's chance of a positive prediction."""
        cells = self.cells(data)
        positives, rows = (np.bincount(cells, weights).reshape(-1, self.count) for weights in (chances, None))
        return float(abs(positives / rows - (positives.sum(1) / rows.sum(1))[:, None]).max())

    def candidate(self, predict, seconds, setting=""):
        """Measure the model whose chances on a data set are `predict(data)`."""
        figures = []
        for data in load():
            chances = np.asarray(predict(data), float)
            figures += [self.gap(data, chances), float(1 - abs(chances - data.label).mean())]
        return Candidate(*figures, seconds, setting)


PROBLEMS = [Problem(criterion, count) for criterion in CRITERIA for count in GROUP_COUNTS]


def shortfall(candidate, bound):
    """Sorts feasible models first, by their training accuracy, and then the others by their gap."""
    return max(candidate.gap, bound + ROUNDING), -candidate.accuracy


def best(candidates, bound):
    return min(candidates, key=lambda candidate: shortfall(candidate, bound))
