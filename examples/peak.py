"""Fit a cubic to x² + 0.5x, under the constraint that its peak on [−1, 1] lies at x = 0.

Run from the repository's root: python -m examples.peak
"""

import jax
import jax.numpy as jnp
import optax

import alx

STEPS, PEAK = 1000, 0.0
x = jnp.linspace(-1, 1, 41)
y = x**2 + 0.5 * x


def loss(coefficients):
    return jnp.mean((jnp.polyval(coefficients, x) - y) ** 2)


def slope_at_peak(coefficients):
    return jax.grad(jnp.polyval, argnums=1)(coefficients, PEAK)


def height_above_peak(coefficients):
    return jnp.polyval(coefficients, x) - jnp.polyval(coefficients, jnp.array(PEAK))


def fit(tx):
    def step(state, _):
        coefficients, opt_state = state
        updates, opt_state = tx.update(jax.grad(loss)(coefficients), opt_state, coefficients)
        return (optax.apply_updates(coefficients, updates), opt_state), None

    start = jnp.ones(4)
    return jax.lax.scan(step, (start, tx.init(start)), length=STEPS)[0]


def main():
    adam = optax.adam(optax.cosine_decay_schedule(0.05, STEPS))
    fits = {
        "unconstrained": adam,
        "slope 0 at the peak": alx.projected(adam, slope_at_peak),
        "and no point higher": alx.projected(adam, slope_at_peak, inequality=height_above_peak),
    }
    print(f"{'':20}    loss  slope at 0  highest point less f(0)")
    for name, tx in fits.items():
        found, opt_state = fit(tx)
        print(f"{name:20} {loss(found):7.4f}  {slope_at_peak(found):10.4f}  {height_above_peak(found).max():23.4f}")
    print(f"\nA slope of 0 alone allows a minimum. With the inequalities:\n{alx.report(opt_state)}")


if __name__ == "__main__":
    main()
