"""`constrained` around every Optax optimizer."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

import alx
from tests import optimizers
from tests.helpers import close, toward

REFUSED = {"dpsgd": "differentially private"}
# These change what `constrained` does, so each is compiled by itself.
APART = ["lbfgs", "backtracking", "sam", "opaque sam", "lookahead", "reduce_on_plateau"]
# A matrix, since some optimizers treat vectors as Adam does. The answer is the target, scaled to the unit ball.
TARGET = np.float32([[3.0, 1.0], [-0.5, 2.0]])
START, ANSWER = np.float32([[0.1, -0.2], [0.3, 0.1]]), TARGET / np.linalg.norm(TARGET)
MULTIPLIER = (np.linalg.norm(TARGET) - 1) / 2
loss = toward(TARGET)


def in_ball(optimizer, **options):
    return alx.constrained(optimizer, lambda w: jnp.sum(w**2), alx.at_most(1.0), **options)


def train(tx, extra_args, params=START, noise=0.0):
    def step(carry, noise):
        params, state = carry
        w = getattr(params, "fast", params)
        updates, state = tx.update(jax.grad(loss)(w) + noise, state, params, **extra_args(w))
        return (optax.apply_updates(params, updates), state), None

    noises = noise * np.random.default_rng(0).standard_normal((optimizers.STEPS, *START.shape), np.float32)
    with jax.numpy_dtype_promotion("standard"):  # Optax's own code needs it.
        return jax.lax.scan(step, (params, tx.init(params)), noises)[0]


def fault(weights, state, frozen=False, may_be_outside=False):
    """Weights that a rate of 0 has `frozen` no longer answer to λ, so nothing holds that to its value."""
    error, report = abs(weights - ANSWER).max(), alx.report(state)
    is_priced = frozen or abs(state.duals.multiplier / MULTIPLIER - 1) < 0.05
    if error < 2e-3 and is_priced and (may_be_outside or report.feasible is not False):
        return None
    return float(error), float(state.duals.multiplier), report.feasible


@pytest.mark.parametrize("name", REFUSED)
def test_refused_by_name(name):
    with pytest.raises(ValueError, match=REFUSED[name]):
        in_ball(optax.chain(optax.clip(1.0), optimizers.OPTIMIZERS[name]())).init(START)


def test_lbfgs_is_refused_without_its_search_or_over_replicas():
    with pytest.raises(ValueError, match="L-BFGS with no line search"):
        in_ball(optax.lbfgs(0.1, linesearch=None)).init(START)
    with pytest.raises(ValueError, match="shard the batch under jit"):
        in_ball(optax.lbfgs(), axis_name="batch").init(START)


@pytest.mark.slow
@pytest.mark.parametrize("name", APART)
def test_it_reaches_the_answer(name):
    params = optax.LookaheadParams.init_synced(START) if name == "lookahead" else START
    own = {"constraint_args": (), "num_examples": 1}  # Some refuse any argument that they do not know.
    params, state = train(
        in_ball(optimizers.OPTIMIZERS[name]()), lambda w: optimizers.extra_args(name, loss, w) | own, params
    )
    frozen = name == "reduce_on_plateau" and state.inner_state[1].scale < 1e-4
    assert not fault(getattr(params, "slow", params), state, frozen)


@pytest.mark.slow
def test_every_other_optimizer_reaches_the_answer():
    """Compiling the wrapper is most of the cost, so one program switches between the optimizers."""
    names = [name for name in optimizers.OPTIMIZERS if name not in [*REFUSED, *APART]]
    built = {name: optax.with_extra_args_support(optimizers.OPTIMIZERS[name]()) for name in names}
    # Its momentum is a sum, by default over 100 steps. It then ends 10⁻³ off even with λ given.
    built["simplified_ademamix"] = contrib.simplified_ademamix(optimizers.decaying(0.003), b1=0.9)
    # Its steps have one length however small the gradient. At the common rate it ends 0.14% outside, and is told so.
    built["lamb"] = optax.with_extra_args_support(optax.lamb(optimizers.decaying(0.01)))

    def update(grads, states, params, *, index, **given):
        def branch(name):
            wanted = {key: given[key] for key in optimizers.extra_args(name, loss, params)}
            updates, state = built[name].update(grads, states[name], params, **wanted)
            return updates, states | {name: state}

        return jax.lax.switch(index, [lambda name=name: branch(name) for name in names])

    tx = in_ball(optax.GradientTransformationExtraArgs(lambda w: {n: built[n].init(w) for n in names}, update))
    run = jax.jit(lambda index: train(tx, lambda w: {"index": index, "value": loss(w), "obj_fn": loss}))
    faults = {}
    for index, name in enumerate(names):
        weights, state = run(index)
        if name.startswith("schedule_free"):
            weights = contrib.schedule_free_eval_params(state.inner_state[name], weights)
        # Its rate grows until it rings by itself. That lowers the gain, and it may end 0.1% outside.
        faults[name] = fault(weights, state._replace(inner_state=None), may_be_outside=name == "mechanize")
    assert not {name: found for name, found in faults.items() if found}


@pytest.mark.slow
def test_schedule_free_evaluation_weights_meet_the_bound_under_noise():
    params, state = train(in_ball(contrib.schedule_free_adamw(0.03)), lambda _: {}, noise=1.0)
    close(jnp.sum(contrib.schedule_free_eval_params(state.inner_state, params) ** 2), 1, 0.01)


@pytest.mark.slow
def test_a_plateau_under_noise_still_lowers_the_rate():
    plateau = contrib.reduce_on_plateau(0.5, patience=50, min_scale=0.1)
    params, state = train(in_ball(optax.chain(optax.sgd(0.03), plateau)), lambda w: {"value": loss(w)}, noise=1.0)
    close(state.inner_state[1].scale, 0.1)
    close(params, ANSWER, 0.05)


@pytest.mark.slow
def test_sam_is_held_to_the_bound_at_its_unperturbed_weights():
    sam = contrib.sam(optimizers.OPTIMIZERS["adam"](), optax.chain(optax.scale_by_sign(), optax.sgd(0.05)))
    params, state = train(in_ball(sam), lambda _: {})
    assert state.duals.clock.steps == optimizers.STEPS // 2
    close(jnp.sum(params**2), 1, 0.01)
