"""The bound and the settings that `constrained` was built with.

The optimizer's state has them too, and they may be edited there. Whichever of the two changed last holds.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from alx.methods.protocol import Method
from alx.multipliers import indexed
from alx.multipliers.state import DualState, parts_of, with_parts


class Settings(NamedTuple):
    bound: Array
    method: Method
    checksum: Array  # Comparing the bounds themselves would read every row of a large state at every step.

    @classmethod
    def of(cls, state: DualState) -> "Settings":
        bound, method = state.bound, state.method
        numbers = jnp.concatenate([jnp.ravel(leaf).astype(jnp.float32) for leaf in jax.tree.leaves((bound, method))])
        bits = lax.bitcast_convert_type(numbers, jnp.int32)
        # Odd weights keep any one change from cancelling, and the shift keeps the high bits from overflowing away.
        return cls(bound, method, jnp.sum((bits ^ (bits >> 16)) * (2 * jnp.arange(len(bits), dtype=jnp.int32) + 1)))

    def stamped(self, state: DualState) -> DualState:
        rows, shared = parts_of(state)
        return with_parts(state, rows, shared._replace(origin=self.checksum.astype(jnp.int32)))

    def adopted_if_new(self, state: DualState) -> DualState:
        def adopt(part: DualState, index: Array | None) -> DualState:
            rows, shared = parts_of(part)
            rows = rows._replace(bound=self.bound if index is None else self.bound.at[index].get(mode="clip"))
            if len({jax.tree.structure(method) for method in (self.method, shared.method)}) == 1:
                shared = shared._replace(method=self.method)
            return self.stamped(with_parts(part, rows, shared))

        return indexed.on_every_row_if(parts_of(state)[1].origin != self.checksum, adopt, state)
