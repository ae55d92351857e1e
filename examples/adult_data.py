"""The Adult census data as arrays. Its credit is in data/README.md."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

NUMERIC = [0, 4, 10, 11, 12]  # Age, years of education, capital gain and loss, hours a week.
CATEGORICAL = [1, 3, 5, 6, 7, 8, 9, 13]
RACE, SEX, INCOME = 8, 9, 14
RACES = ["Amer-Indian-Eskimo", "Asian-Pac-Islander", "Black", "Other", "White"]  # As the census files spell them.
GROUPS = [f"{race} {sex}" for race in RACES for sex in ("women", "men")]


class Data(NamedTuple):
    features: np.ndarray
    label: np.ndarray  # Whether the income is above 50,000 dollars.
    male: np.ndarray
    group: np.ndarray  # Race and sex, as an index into GROUPS.


def _table(name):
    return np.char.strip(np.loadtxt(Path(__file__).parent / "data" / name, "U32", delimiter=",", comments="|"))


def load():
    """The training and the test set, standardised and one-hot encoded by the training set."""
    train, test = _table("adult.data.gz"), _table("adult.test.gz")
    numeric = train[:, NUMERIC].astype(float)

    def encode(table):
        columns = [(table[:, NUMERIC].astype(float) - numeric.mean(0)) / numeric.std(0)]
        columns += [table[:, [column]] == np.unique(train[:, column]) for column in CATEGORICAL]
        label, male = np.char.startswith(table[:, INCOME], ">"), table[:, SEX] == "Male"
        group = 2 * np.searchsorted(RACES, table[:, RACE]) + male
        return Data(np.hstack(columns).astype(np.float32), label, male, group)

    return encode(train), encode(test)
