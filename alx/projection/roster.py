"""How each named constraint fared on the last step.

An optimizer's `init` is not given the constraints' arguments, so it cannot learn their names, and a state may not
change its structure later. So the roster has a fixed size, and holds the names as bytes.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

ROWS = 32
BYTES = 1024
OTHERS = "others"  # Shares one row among the names that do not fit.
STATUSES = ("slack", "binding", "violated")


class Entry(NamedTuple):
    name: str  # Empty for residuals that have none.
    bound: str
    residual: float
    status: str


class Roster(NamedTuple):
    text: Array  # A line of UTF-8 for each row: its name, a tab and its bound.
    residuals: Array
    statuses: Array  # Positions in STATUSES.

    def entries(self) -> list[Entry]:
        """The rows, on the host. Of a batch of states, as from `vmap`, the worst of each row."""
        text = np.asarray(self.text, np.uint8).reshape(-1, BYTES)[0].tobytes().rstrip(b"\0").decode()
        residuals, statuses = (np.reshape(array, (-1, ROWS)).max(0) for array in (self.residuals, self.statuses))
        labels = [line.rpartition("\t") for line in text.split("\n")]
        return [Entry(n, bound, float(residuals[i]), STATUSES[statuses[i]]) for i, (n, _, bound) in enumerate(labels)]


def roster_of(names: list[str], is_inequality: list[bool], residuals: Array, statuses: Array) -> Roster:
    """From a name, a kind, a residual and a status for each part of the residuals. Parts may share a name."""
    shown = list(dict.fromkeys(names))
    while True:
        rows = [name if name in shown else OTHERS for name in names]
        members = {row: np.array(rows) == row for row in rows}
        text = "\n".join(f"{row}\t{_bound(np.array(is_inequality)[own])}" for row, own in members.items()).encode()
        if len(members) <= ROWS and len(text) <= BYTES:
            break
        shown = shown[: min(len(shown), ROWS) - 1]
    table = np.pad(list(members.values()), ((0, ROWS - len(members)), (0, 0)))
    worst = (jnp.where(table, values[None], 0).max(1) for values in (residuals, statuses))
    return Roster(jnp.asarray(np.frombuffer(text.ljust(BYTES, b"\0"), np.uint8)), *worst)


def _bound(is_inequality: np.ndarray) -> str:
    return ", ".join("<= 0" if kind else "== 0" for kind in np.unique(is_inequality))
