import jax
import jax.numpy as jnp
import numpy as np
import pytest

import alx
from tests.helpers import close, feed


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


def history():
    duals = {
        "floor": alx.at_least([1.0, 2.0], method=alx.methods.rectified(update_examples=1)),
        "gap": alx.between(-1, 1),
    }
    for gap in (0.5, -3.0):
        duals = feed(duals, [alx.penalty(duals, {"floor": [0.5, 0.0], "gap": gap})[1]])
        yield jax.jit(alx.metrics)(duals)


def test_metrics_are_scalars_of_the_worst_element():
    metrics = list(history())[-1]
    expected = {
        "floor/value": 0,
        "floor/violation": 2,
        "floor/bound": 2,
        "floor/multiplier": 2,
        "floor/updates": 2,
    }
    expected |= {"gap/value": -3, "gap/violation": 2, "gap/low": -1, "gap/high": 1, "gap/skipped": 0}
    close({key: metrics[key] for key in expected}, expected)
    assert all(value.shape == () for value in metrics.values())


@pytest.mark.parametrize("stacked", [False, True])
def test_plot_draws_values_bounds_and_residuals(stacked):
    steps = [metrics | {"step": 10 * i, "projection/residual": 1e-6} for i, metrics in enumerate(history())]
    figure = alx.plot(jax.tree.map(lambda *x: np.stack(x), *steps) if stacked else steps)
    labels = ["floor", "multiplier", "gap", "multiplier", "projection: worst residual"]
    assert [axes.get_ylabel() for axes in figure.axes] == labels
    close(np.array([line.get_ydata() for line in figure.axes[2].lines]), [[0.5, -3], [-1, -1], [1, 1]])
    close(figure.axes[2].lines[0].get_xdata(), [0, 10])


def test_plot_refuses_what_is_not_a_history():
    with pytest.raises(ValueError, match="results of alx.metrics"):
        alx.plot([{"loss": 1.0}])
    with pytest.raises(ValueError, match="one entry per step"):
        alx.plot(next(history()))


def test_stacked_states_give_one_entry_for_each_run():
    def run(values):
        return feed(alx.at_most(1.0, shape=3, method=alx.methods.rectified(update_examples=1)), [values])

    values = np.array([[0.5, 2.0, 0.0], [3.0, np.nan, 1.0]])
    metrics = alx.metrics(jax.jit(jax.vmap(run))(values))
    assert {value.shape for value in metrics.values()} == {(2,)}
    close(
        [metrics[f"constraint/{key}"] for key in ("value", "multiplier", "skipped")],
        list(np.array([[3, 4], [1, 1.5], [0, 1]])),
    )
