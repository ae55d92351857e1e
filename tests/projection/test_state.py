import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization

import alx
from alx.projection.transformations import SLACK, VIOLATED, status_table


@pytest.mark.parametrize(("length", "shown"), [(3, 31), (300, 3)], ids=["many", "long"])
def test_names_that_do_not_fit_share_a_row_which_shows_their_worst(length, shown):
    names = [f"{i:0{length}}" for i in range(40)]
    *first, last = status_table(
        names, ["== 0"] * 39 + ["<= 0"], jnp.arange(40.0), 2 * (jnp.arange(40) == 35).astype(int)
    ).entries()
    assert first == [(names[i], ("== 0", i, SLACK)) for i in range(shown)]
    assert last == ("others", ("== 0, <= 0", 39, VIOLATED))


def test_a_state_of_format_1_opens_with_its_verdict():
    tx = alx.projected(optax.sgd(0.1, momentum=0.5), inequality=lambda x: x - 1)
    like, trace = tx.init(jnp.zeros(2)), np.float32([1, 2])
    counts = {"steps": 9, "skipped": 1, "unconverged": 0, "unmet": 3, "altered": 0}
    old = {name: np.int32(count) for name, count in counts.items()} | {"binding": np.True_}
    old |= {"residual": np.float32(0.5), "step_length": np.float32(0.1), "fingerprint": np.float32(2)}
    old["inner_state"] = (optax.TraceState(trace), optax.EmptyState())

    def restore(template):
        jax.tree.map(chex.assert_trees_all_equal_shapes_and_dtypes, template, old)  # A ValueError in another format.
        return old

    for state in serialization.from_bytes(like, serialization.to_bytes(old)), alx.migrate(restore, like):
        chex.assert_trees_all_equal_shapes_and_dtypes(state, like)
        chex.assert_trees_all_equal({name: getattr(state, name) for name in old}, old)
        verdict = alx.report(state).constraints["projection"]
        assert (verdict.status, verdict.value, verdict.bound) == ("violated", 0.5, "<= 0")
        chex.assert_trees_all_equal(serialization.from_bytes(like, serialization.to_bytes(state)), state)
        chex.assert_trees_all_equal(optax.tree.get(state, "trace"), trace)
