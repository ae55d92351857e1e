import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import alx
from alx.multipliers import fusing
from tests.helpers import close, feed_many, optimised

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU's update is fused")


def is_fused(state):
    lowered = jax.jit(alx.observe).lower(state, jnp.zeros_like(state.bound))
    return "xla_cpu_small_call" in lowered.as_text()


def test_the_default_update_takes_a_few_kernels():
    text = optimised(jax.jit(alx.observe).lower(alx.at_most(1.0), 0.0)).as_text()
    assert text[text.index("ENTRY") :].count(" fusion(") < 10  # Unfused, it takes over a hundred.


@pytest.mark.parametrize("name", ["auto", "rectified", "phr", "lagrangian", "pid", "nu_pi", "multiplicative"])
def test_every_method_is_fused(name):
    assert is_fused(alx.between(0, optax.linear_schedule(2, 1, 10), shape=2, method=getattr(alx.methods, name)()))


def test_a_large_state_is_not():
    assert not is_fused(alx.at_most(1.0, shape=fusing.MOST_MULTIPLIERS + 1, method=alx.methods.lagrangian()))


def test_a_method_with_a_callback_still_runs():
    seen = []

    class Logged(alx.methods.Method):
        def update(self, multiplier, memory, feedback):
            jax.debug.callback(seen.append, feedback.violation)
            return multiplier + feedback.violation, memory

    dual = alx.at_most(0.0, method=Logged())
    assert not is_fused(dual) and alx.observe(dual, 2.0)[0].multiplier == 2
    jax.effects_barrier()
    assert seen == [2]


@pytest.mark.slow
def test_fusing_changes_no_result(monkeypatch):
    violations = np.random.default_rng(0).normal(0.3, size=(40, 3))
    _, (fused, _) = feed_many(alx.at_most(1.0, shape=3), violations)
    monkeypatch.setattr(fusing, "is_one_cpu", lambda: False)
    jax.clear_caches()
    assert not is_fused(alx.at_most(1.0, shape=3))
    close(fused / fused.max(), feed_many(alx.at_most(1.0, shape=3), violations)[1][0] / fused.max(), 1e-4)
    jax.clear_caches()
