import jax
import jax.numpy as jnp
import numpy as np
import pytest

import alx
from tests.helpers import close


def track(duals, losses, values, **options):
    def step(best, candidate):
        best = alx.keep_best(best, candidate[0], candidate[1], duals, candidate[2], **options)
        return best, (best.params, best.feasible)

    return jax.lax.scan(step, alx.init_best(-1), (jnp.arange(len(losses)), jnp.array(losses), values))


def test_least_violating_until_one_is_feasible_then_lowest_loss():
    losses, values = [1, 0, 5, np.nan, 9, 0, 0, 7, 8], jnp.array([3, 4, 2, 0, 1, 1.001, np.nan, 0, 0])
    best, (kept, feasible) = track(alx.at_most(1.0), losses, values)
    assert kept.tolist() == [0, 0, 2, 2, 4, 4, 4, 7, 7]
    assert feasible.tolist() == [False] * 4 + [True] * 5
    close((best.loss, best.violation), (7, -1))
    assert track(alx.at_most(1.0), losses, values, tolerance=0.01)[0].params == 5


def test_equalities_count_both_ways_and_every_constraint_must_hold():
    values = [jnp.array([0.5, 1.0001, 1.0]), jnp.array([0.0, 0.0, -2.0])]
    best, _ = track([alx.equal_to(1.0), alx.between(-1, 1)], [0, 2, 1], values)
    assert best.params == 1 and best.feasible


def test_nothing_measured_is_not_feasible():
    best, _ = track(alx.at_most(1.0), [0.0], alx.Measurement(jnp.zeros(1), weight=jnp.zeros(1)))
    assert best.params == -1 and not best.feasible


@pytest.mark.parametrize("template", [0, jnp.zeros(2), jnp.bfloat16(0)])
def test_a_candidate_is_never_cast_or_broadcast(template):
    with pytest.raises(ValueError, match="init_best was given"):
        alx.keep_best(alx.init_best(template), 0.75, 1.0, alx.at_most(1.0), 0.5)
