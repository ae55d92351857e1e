"""`fit` and `frontier`, on problems whose answers are known."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from scipy import optimize, stats

import alx
from tests.helpers import close

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(203, 3)).astype(np.float32)
Y = X @ np.float32([1, 2, -1]) + RANDOM.normal(0, 0.1, 203).astype(np.float32)
ASCENT = alx.methods.lagrangian(optax.sgd(0.02))  # For tests of the loop alone. It compiles quickly.


@pytest.fixture(autouse=True)
def _one_device():
    with jax.default_device(jax.devices()[0]):
        yield


def regression(w, batch):
    x, y = batch
    return jnp.mean((x @ w - y) ** 2), w @ w


def ridge(bound):
    """The least-squares weights with |w|² = bound, from the secular equation."""

    def weights(multiplier):
        return np.linalg.solve(X.T @ X / len(X) + multiplier * np.eye(3), X.T @ Y / len(X))

    return weights(optimize.brentq(lambda multiplier: np.sum(weights(multiplier) ** 2) - bound, 0, 100))


def parabola(w):
    return (w - 3) ** 2, w


def test_minibatches_of_pandas_columns_end_at_the_constrained_optimum(capsys):
    frame = pd.DataFrame(X).assign(never=False)  # Bools beside floats, as pd.get_dummies leaves them.
    adam = optax.adam(optax.cosine_decay_schedule(0.05, 1003))
    result = alx.fit(regression, np.zeros(4), alx.at_most(1.0), adam, 1003, (frame, pd.Series(Y)), batch_size=50)
    close(result.params[:3], ridge(1.0), 0.02)
    assert result.report.feasible and result.params @ result.params <= 1 and not result.stopped
    close(result.loss, np.mean((X @ np.asarray(result.params[:3]) - Y) ** 2), 1e-5)
    assert (
        result.duals.clock.steps == result.history["step"][-1] == 1003 and (np.diff(result.history["step"]) > 0).all()
    )
    assert [axes.get_ylabel() for axes in alx.plot(result).axes] == ["constraint", "multiplier"]
    last_line = capsys.readouterr().err.split("\r")[-1]
    assert "1003/1003" in last_line and "loss 2." in last_line and "constraint" in last_line


def test_it_takes_the_steps_of_a_loop_written_by_hand():
    w, dual, adam = jnp.zeros(3), alx.at_most(100.0, method=ASCENT, multiplier_init=30.0), optax.adam(0.1)
    result = alx.fit(regression, w, dual, adam, 13, (X, Y), progress=False)

    def step(carry, _):
        w, opt_state, dual = carry
        loss, grads, dual = alx.value_and_grad(regression)(w, dual, (X, Y))
        updates, opt_state = adam.update(grads, opt_state)
        return (w + updates, opt_state, dual), loss

    (w, _, dual), losses = jax.lax.scan(step, (w, adam.init(w), dual), length=13)
    close((result.params, result.duals.multiplier, result.history["loss"]), (w, dual.multiplier, losses), 1e-5)


def test_a_second_call_compiles_nothing_whatever_its_bound_start_and_key(caplog):
    sgd = optax.sgd(0.05)

    def run(bound, start, key):
        result = alx.fit(regression, start, alx.at_most(bound, method=ASCENT), sgd, 20, (X, Y), batch_size=50, key=key)
        assert result.report.feasible and result.report.restoration.moved

    run(1.0, np.zeros(3), 0)
    with jax.log_compiles():
        run(0.5, np.ones(3), 1)
    assert not [message for message in caplog.messages if message.startswith("Compiling")]


def test_each_epoch_sees_each_row_once_and_each_step_has_a_new_key():
    seen = []

    def terms(w, rows, key, train):
        if train:
            jax.debug.callback(lambda *args: seen.append(args), rows, jax.random.uniform(key))
        return parabola(w)

    alx.fit(terms, 0.0, alx.at_most(9.0, method=ASCENT), optax.sgd(0.1), 12, np.arange(12), batch_size=4, key=1)
    epochs = np.reshape([rows for rows, _ in seen], (4, 12))
    assert (np.sort(epochs) == np.arange(12)).all() and len(np.unique(epochs, axis=0)) == 4
    assert len({float(number) for _, number in seen}) == 12


@pytest.mark.slow
def test_several_devices_each_take_part_of_the_batch_and_give_the_answer_of_one():
    shards = []

    def terms(w, batch, train):
        if train:
            jax.debug.inspect_array_sharding(batch[0], callback=lambda s: shards.append(s.shard_shape((48, 3))))
        return regression(w, batch)

    def run(terms, batch_size):
        dual = alx.at_most(1.0, method=ASCENT)
        return alx.fit(terms, jnp.zeros(3), dual, optax.sgd(0.02), 200, (X, Y), batch_size=batch_size)

    for function, batch_size in ((terms, 48), (regression, None)):  # The devices cannot share 203 rows equally.
        with jax.default_device(None):
            on_several = run(function, batch_size)
        on_one = run(regression, batch_size)
        close(on_several.history, on_one.history, 1e-4)
        close(on_several.params, on_one.params, 1e-3)  # The search in finish stops at about this precision.
    assert set(shards) == {(48 // jax.local_device_count(), 3)}


@pytest.mark.slow
def test_a_function_draws_from_the_present_model_in_training_and_in_finishing():
    def rollout(mean, key, step):
        return mean + 0.1 * jax.random.normal(key, (256,))

    def terms(mean, actions):  # The gradient of the mean action is 1, but no gradient flows through the sample.
        return (mean - 3) ** 2, alx.Measurement(actions.mean(), surrogate=mean)

    result = alx.fit(terms, 0.0, alx.at_most(1.0, method=ASCENT), optax.sgd(0.05), 200, rollout)
    assert result.history["constraint/value"][-1] > 1.1 and result.report.feasible
    close(result.params, 1.0, 0.01)


@pytest.mark.slow
@pytest.mark.parametrize("make", [alx.at_most, alx.equal_to])
def test_finishing_does_not_fit_the_noise_of_drawn_batches(make):
    """One batch's value has a deviation of 0.3, so the mean of 32 is off by 0.05, and that of 1,000 by 0.01."""

    def terms(w, noise):
        return jnp.sum((w - 3) ** 2), w + noise

    def draw(w, key, step):
        return 0.3 * jax.random.normal(key, w.shape)

    adam = optax.adam(optax.cosine_decay_schedule(0.05, 2000))
    result = alx.fit(terms, jnp.zeros(8), make(1.0, shape=8), adam, 2000, draw, progress=False)
    assert result.report.feasible and abs(result.params - 1).max() < 0.06


@pytest.mark.slow
def test_lbfgs_solves_an_exact_problem():
    result = alx.fit(regression, jnp.zeros(3), alx.at_most(1.0), optax.lbfgs(), 100, (X, Y))
    close(result.params, ridge(1.0), 2e-3)
    assert result.report.feasible


@pytest.mark.slow
def test_finishing_keeps_the_constraint_of_a_projected_optimizer():
    """Five steps leave w[0] far above its bound, so the last move decides where the model ends."""
    optimizer = alx.projected(optax.sgd(0.1), lambda w: w.sum() - 1)
    dual = alx.at_most(0.5, method=ASCENT)
    found = alx.frontier(lambda w: (jnp.sum((w - jnp.array([2.0, 0])) ** 2), w[0]), jnp.zeros(2), [dual], optimizer, 5)
    (result,) = found
    assert found.bounds.tolist() == [0.5]
    assert result.history["constraint/value"][-1] > 0.9 and abs(result.params.sum() - 1) < 1e-6
    close(result.params, [0.5, 0.5], 0.01)
    assert result.report.feasible and set(result.report.constraints) == {"constraint", "projection"}


@pytest.mark.slow
def test_a_projected_optimizer_needs_no_multiplier():
    optimizer = alx.projected(optax.sgd(0.1), lambda w: w @ w - 1)
    result = alx.fit(lambda w, batch: (regression(w, batch)[0], {}), jnp.ones(3), {}, optimizer, 200, (X, Y))
    close((result.params, result.loss), (ridge(1.0), np.mean((X @ ridge(1.0) - Y) ** 2)), 1e-4)
    assert result.report.feasible and not result.report.findings


@pytest.mark.slow
def test_a_model_that_finish_refuses_is_returned_with_the_reason_and_no_claim():
    def terms(w, batch):
        loss, value = regression(w, batch)
        return loss, alx.Measurement(value, standard_error=0.1)

    dual = alx.at_most(100.0, method=ASCENT)
    result = alx.fit(terms, jnp.zeros(3), dual, optax.sgd(0.2), 99, (X, Y), held_out=(X, Y), confidence=0.9)
    close(result.params, np.linalg.lstsq(X, Y)[0], 1e-4)
    assert result.report.feasible is None and "alx.mean" in result.report.findings[0]


@pytest.mark.slow
def test_a_maximum_that_finish_cannot_pool_is_not_judged_by_the_last_minibatches(monkeypatch):
    def terms(w, batch):
        return regression(w, batch)[0], jnp.max(batch[0] @ w)

    monkeypatch.setattr("alx.training.fit.MEMORY", 1)
    result = alx.fit(terms, jnp.zeros(3), alx.at_most(100.0, method=ASCENT), optax.sgd(0.1), 90, (X, Y), batch_size=50)
    assert "finish refused it" in result.report.findings[0] and result.report.feasible is None
    close(result.params, np.linalg.lstsq(X, Y)[0], 0.1)


@pytest.mark.slow
def test_a_fair_classifier_keeps_its_claim_in_the_population():
    """The scores are normal in each group, so the gap of a linear model on new data has a closed form."""
    random = np.random.default_rng(1)

    def sample(rows):
        sex = pd.Series(random.choice(["female", "male"], rows))
        x = random.normal(size=(rows, 2)) + np.outer(sex == "male", [1, 0])
        return {"x": x, "y": pd.Series(x.sum(1) + random.normal(size=rows) > 0.5), "sex": alx.rates.categorical(sex)}

    def terms(w, batch):
        logits = batch["x"] @ w[:2] + w[2]
        loss = optax.sigmoid_binary_cross_entropy(logits, batch["y"]).mean()
        return loss, alx.rates.demographic_parity(logits, batch["sex"])

    claim = {"batch_size": 256, "held_out": sample(20_000), "confidence": 0.99}
    result = alx.fit(terms, jnp.zeros(3), alx.between(-0.1, 0.1), optax.adam(0.01), 1000, sample(5000), **claim)
    w = np.asarray(result.params)
    gap = np.diff(stats.norm.cdf(np.array([w[2], w[0] + w[2]]) / np.hypot(*w[:2]))).item()
    assert result.report.feasible and 0.05 < gap < 0.1


@pytest.mark.slow
def test_a_bound_generalises_when_validation_rows_drive_the_multiplier():
    """With 400 features and 3,000 rows the model overfits. A negative row is N(0, I), so its true rate is known."""
    random, signal = np.random.default_rng(0), np.eye(400)[0] * 2

    def sample():
        y = random.random(3000) < 0.5
        return random.normal(size=(3000, 400)) + np.outer(y, signal), y

    def on_rows(w, rows):
        logits = rows[0] @ w[1:] + w[0]
        return optax.sigmoid_binary_cross_entropy(logits, rows[1]).mean(), alx.rates.false_positive_rate(
            logits, rows[1]
        )

    def generalising(w, batch):
        (loss, fitted), (_, unseen) = (on_rows(w, rows) for rows in batch)
        return loss, alx.Measurement(unseen.value, surrogate=fitted.surrogate, weight=unseen.weight)

    def true_rate(terms, data):
        adam = optax.adam(optax.cosine_decay_schedule(0.03, 1500))
        result = alx.fit(terms, np.zeros(401), alx.at_most(0.05), adam, 1500, data, batch_size=250)
        assert result.report.feasible and result.history["constraint/value"][-100:].mean() < 0.06
        return stats.norm.cdf(result.params[0] / np.linalg.norm(result.params[1:]))

    training, validation = sample(), sample()
    assert true_rate(on_rows, training) > 0.1
    # The standard error of a rate of 0.05 on 1,500 negative rows is 0.0056. Three of those are allowed.
    assert abs(true_rate(generalising, (training, validation)) - 0.05) < 0.017


@pytest.mark.slow
def test_data_too_large_to_evaluate_at_once_is_finished_in_pieces(monkeypatch):
    sizes = set()

    def terms(w, batch):
        sizes.add(len(batch[0]))
        return regression(w, batch)[0], jnp.mean((batch[0] @ w) ** 2)

    monkeypatch.setattr("alx.training.fit.MEMORY", 1)
    result = alx.fit(terms, jnp.zeros(3), alx.at_most(1.0, method=ASCENT), optax.sgd(0.1), 9, (X, Y), batch_size=100)
    # Half a piece is evaluated to check that the value is a mean.
    assert sizes == {100, 50, 3} and result.report.feasible and result.report.restoration.moved
    close((result.loss, result.report.constraints["constraint"].value), terms(result.params, (X, Y)), 1e-5)


@pytest.mark.slow
def test_a_schedule_free_optimizer_returns_its_average():
    w = jnp.zeros(())
    opt_state = (optimizer := optax.contrib.schedule_free_sgd(0.1)).init(w)
    result = alx.fit(parabola, w, alx.at_most(9.0, method=ASCENT), optimizer, 5)
    for _ in range(5):
        update, opt_state = optimizer.update(2 * (w - 3), opt_state, w)
        w += update
    close(result.params, optax.contrib.schedule_free_eval_params(opt_state, w), 1e-5)
    assert abs(result.params - w) > 0.01


def test_a_diverging_run_stops_early_with_a_finite_model():
    result = alx.fit(parabola, 0.0, alx.at_most(1.0, method=ASCENT), optax.sgd(1.1), 100_000, progress=False)
    assert result.stopped == "diverged" and np.isfinite(result.params) and result.history["step"][-1] < 1000
    assert "diverged by step" in result.report.findings[0] and "learning rate" in result.report.findings[0]


@pytest.mark.slow
def test_nan_in_the_data_is_named_and_no_claim_is_made():
    data, dual = (X, np.where(np.arange(len(Y)) == 7, np.nan, Y)), alx.at_most(100.0, method=ASCENT)

    def terms(w, batch):
        return regression(w, batch)[0], alx.mean(batch[0] @ w)

    result = alx.fit(terms, jnp.zeros(3), dual, optax.sgd(0.1), 900, data, held_out=(X, Y), confidence=0.9)
    assert "holds NaN" in result.report.findings[0] and not result.report


def test_ctrl_c_returns_the_runs_so_far(monkeypatch):
    updates = itertools.count()

    def press(*_):
        if next(updates) == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr("tqdm.tqdm.update", press)
    sets = [alx.at_most(bound, method=ASCENT) for bound in (5.0, 6.0)]
    (result,) = alx.frontier(parabola, 0.0, sets, optax.sgd(0.01), 1000, progress=False)
    steps = int(result.duals.clock.steps)
    assert result.stopped == "interrupted" and 0 < steps < 1000 and "interrupted" in result.report.findings[0]
    close(result.params, 3 - 3 * 0.98**steps, 1e-5)


def test_a_frontier_has_the_known_losses_and_slopes_and_compiles_its_loop_once(caplog):
    adam = optax.adam(optax.cosine_decay_schedule(0.1, 1000))
    sets = [{"size": alx.at_most(bound), "sign": alx.at_least(-5.0)} for bound in (0.5, 2.0, 5.0)]
    with jax.log_compiles():
        found = alx.frontier(lambda w: ((w - 3) ** 2, {"size": w**2 + 1, "sign": w}), 0.5, sets, adam, 1000)
    assert sum(message.startswith("Compiling") and "_chunk" in message for message in caplog.messages) == 1
    assert found.name == "size" and found.feasible.tolist() == [False, True, True]
    close((found.bounds, found.losses[1:], found.slopes[1]), (np.array([0.5, 2, 5]), np.array([4, 1]), -1), 0.01)
    assert np.isnan(found.slopes[0])
    assert [line.split()[-1] for line in str(found).splitlines()] == ["feasible", "no", "yes", "yes"]
    feasible, infeasible = alx.plot(found).axes[0].lines
    assert feasible.get_xdata().tolist() == [2, 5] and infeasible.get_xdata().tolist() == [0.5]


@pytest.mark.slow
def test_tries_return_the_best_of_the_three_settings_with_one_compiled_loop(caplog):
    """Sixty steps are too few to converge, so the settings end at different losses."""

    def run(method=None, **options):
        return alx.fit(regression, jnp.ones(3), alx.at_most(1.0, method=method), optax.sgd(0.01), 60, (X, Y), **options)

    with jax.log_compiles():
        best = run(tries=3)
    for program in ("_chunk", "_measure", "_vjp"):
        assert sum(message.startswith(f"Compiling jit({program})") for message in caplog.messages) == 1
    settings = [{}, {"gain": 0.3, "approach_steps": 30}, {"gain": 3.0}]
    alone = [run(alx.methods.auto(**setting)) for setting in settings]
    losses = [result.loss if result.report else np.inf for result in alone]
    assert len(set(losses)) > 1 and best.report.feasible and best.setting == settings[np.argmin(losses)]
    close(best.params, alone[np.argmin(losses)].params)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"data": (X, pd.Series(["a"] * len(X)))}, r"data\[1\] holds strings.*alx.rates.categorical"),
        ({"data": {"sex": pd.Series(["f", "m"], dtype="category")}}, r"data\['sex'\] holds strings"),
        ({"data": pd.Series([True, None], dtype="boolean")}, "other objects"),
        ({"data": (X, Y[:5])}, r"one length, but has \[5, 203\]"),
        ({"data": (X, Y.tolist())}, "np.asarray"),
        ({"data": None, "batch_size": 8}, "Leave it out"),
        ({"steps": 1e3}, "steps must be a positive integer"),
        ({"params": np.zeros(3, int)}, "params holds integers"),
        ({"held_out": (X, Y)}, "both held_out and a confidence"),
        ({"held_out": (X, Y), "confidence": 95}, "such as 0.95"),
        ({"data": None, "held_out": (X, Y), "confidence": 0.9}, "structure of data"),
        ({"tries": 4}, "up to 3 settings"),
        ({"tries": 3, "duals": alx.at_most(1.0, method=ASCENT)}, "methods.auto"),
        ({"optimizer": optax.lbfgs(), "batch_size": 8}, "same data at every step"),
    ],
)
def test_unusable_input_is_refused_before_training(change, message):
    given = {"params": np.zeros(3), "duals": alx.at_most(1.0), "optimizer": optax.sgd(0.1), "steps": 9, "data": (X, Y)}
    with pytest.raises((TypeError, ValueError), match=message):
        alx.fit(regression, **given | change)


def test_held_out_columns_in_another_order_are_refused():
    frame = pd.DataFrame(np.asarray(X), columns=["a", "b", "c"])
    held_out = frame[["b", "a", "c"]], Y
    with pytest.raises(ValueError, match=r"held_out\[0\] has the columns \['b', 'a', 'c'\]"):
        alx.fit(
            regression, jnp.zeros(3), alx.at_most(1.0), optax.sgd(0.1), 5, (frame, Y), held_out=held_out, confidence=0.9
        )


def test_a_claim_without_a_dual_state_is_refused():
    with pytest.raises(ValueError, match="no dual state"):
        alx.fit(lambda w, x: (w**2, {}), 1.0, {}, optax.sgd(0.1), 5, Y, held_out=Y, confidence=0.9)


def test_a_second_call_sees_a_change_in_what_terms_and_the_optimizer_read():
    outside, dual = {"target": 3.0, "shift": np.zeros(2), "rate": 0.0}, alx.at_most(9.0, method=ASCENT)
    sgd = optax.sgd(lambda _: outside["rate"])

    def terms(w):
        return (w - outside["target"]) ** 2, w + jnp.sum(outside["shift"])

    assert alx.fit(terms, 0.0, dual, sgd, 30, progress=False).params == 0
    outside["rate"] = 0.25
    close(alx.fit(terms, 0.0, dual, sgd, 30, progress=False).params, 3)
    outside["target"] = 4.0
    close(alx.fit(terms, 0.0, dual, sgd, 30, progress=False).params, 4)
    assert alx.finish(4.0, terms, dual, progress=False)[0] == 4
    outside["shift"] = np.full(2, 3.0)
    close(alx.finish(4.0, terms, dual, progress=False)[0], 3, 0.01)


def test_finishing_moves_no_leaf_that_the_optimizer_froze():
    def terms(p):
        return (p["head"] - 3) ** 2, p["head"] + p["body"]

    optimizer = optax.selective_transform(optax.sgd(0.1), freeze_mask={"head": False, "body": True})
    result = alx.fit(terms, {"head": 0.0, "body": 0.5}, alx.at_most(1.0, method=ASCENT), optimizer, 5, progress=False)
    assert result.report.restoration.moved and result.params["body"] == 0.5
    close(result.params["head"], 0.5, 0.01)


@pytest.mark.parametrize("name", ["steps", "tries"])
def test_a_count_of_none_is_refused_by_name(name):
    with pytest.raises(ValueError, match=f"{name} must be a positive integer"):
        alx.fit(parabola, 0.0, alx.at_most(1.0), optax.sgd(0.1), **{"steps": 5, name: None})


def test_integers_that_would_wrap_around_are_refused():
    with pytest.raises(ValueError, match="integers that 32 bits cannot"):
        alx.fit(lambda w, t: (w**2, w * t.mean()), 1.0, alx.at_most(1.0), optax.sgd(0.1), 5, np.array([1, 2**40]))


def test_a_claim_about_a_plain_value_is_refused_before_training():
    with pytest.raises(ValueError, match="does not say how uncertain.*standard_error"):
        alx.fit(lambda w, x: (w**2, w), 1.0, alx.at_most(1.0), optax.sgd(0.1), 10**9, Y, held_out=Y, confidence=0.9)


@pytest.mark.slow
def test_a_group_out_of_range_is_named_as_the_cause():
    def terms(w, groups):
        return w**2, alx.rates.demographic_parity(w * groups, groups)

    result = alx.fit(terms, 1.0, alx.between(-0.1, 0.1), optax.sgd(0.1), 5, np.array([1, 2, 1, 2]), progress=False)
    assert "groups must be whole numbers from 0 to 1" in result.report.findings[0]


@pytest.mark.slow
def test_under_multi_steps_the_multiplier_moves_with_the_model_and_finds_the_price():
    """The least (w − 3)² with w ≤ 1 has the price 4."""
    optimizer = optax.MultiSteps(optax.adam(optax.cosine_decay_schedule(0.05, 1000)), 8)
    result = alx.fit(lambda w: ((w - 3) ** 2, w), 0.0, alx.at_most(1.0), optimizer, 8000, progress=False)
    assert result.duals.clock.updates == 1000
    close(result.duals.multiplier, 4, 0.02)


@pytest.mark.slow
def test_a_frontier_has_no_slope_where_bounds_change_by_different_amounts():
    sets = [alx.at_most(bounds, method=ASCENT) for bounds in ([1.0, 1.0], [2.0, 2.0], [0.0, 2.5])]
    found = alx.frontier(lambda w: (jnp.sum((w - 3) ** 2), w), np.zeros(2), sets, optax.sgd(0.1), 500, progress=False)
    close(found.slopes[0], -6, 0.01)
    assert np.isnan(found.slopes[1])
