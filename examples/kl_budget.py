"""Fine-tune distilgpt2 to give praise, within a budget of KL divergence from the pretrained model.

The reward is the number of different words of praise in the 8 tokens that follow a prompt. The KL is that of those
8 tokens, in nats. Nothing here sets a KL coefficient: `alx.at_most(budget)` finds it.

It needs the `lm` extra, and downloads 350 MB once. Run from the repository's root: python -m examples.kl_budget
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm import trange

import alx
from examples import gpt2

PROMPTS = ["The movie was", "The food was", "My day was", "This book is"]  # Each has three tokens.
PRAISE = (
    "good great best excellent wonderful amazing beautiful brilliant fantastic perfect awesome delicious fun funny "
    "nice lovely love loved happy enjoyable exciting interesting inspiring incredible impressive success popular"
)
BATCH, LENGTH, UPDATES, HELD_OUT_BATCHES = 16, 8, 200, 24
ADAPTED_BLOCKS, RANK, LEARNING_RATE = 2, 8, 1e-3


def make_task(tokenizer):
    """A batch of prompts, and the tokens that are rewarded."""
    prompts = np.array([tokenizer.encode(prompt).ids for prompt in PROMPTS])
    praise = [tokenizer.encode(f" {word}").ids for word in PRAISE.split()]
    return np.tile(prompts, (BATCH // len(prompts), 1)), np.array([ids[0] for ids in praise if len(ids) == 1])


def log_probabilities(model, adapters, features):
    return jax.nn.log_softmax(gpt2.head(model, gpt2.top(model, adapters, features)[:, -LENGTH:]))


def roll_out(key, model, adapters, task):
    """Completions, each token's reward, and what the pretrained model would have predicted along the way."""
    prompts, praise = task
    tokens, features = gpt2.sample(key, model, adapters, prompts, LENGTH)
    words_so_far = ((tokens[:, :, None] == praise[None, None]).cumsum(axis=1) > 0).sum(axis=2, dtype=float)
    return {
        "tokens": tokens,
        "features": features,
        "reward": jnp.diff(words_so_far, axis=1, prepend=0.0),
        "reference": log_probabilities(model, [None] * len(adapters), features),
    }


def from_here_on(per_token):
    return jax.lax.cumsum(per_token, axis=1, reverse=True)


def reinforce(chosen, returns):
    """A term whose gradient is that of the mean return, through the choice of tokens.

    Each completion is compared with the others in its batch, which lowers the noise and adds no bias.
    """
    advantage = (returns - returns.mean(axis=0, keepdims=True)) * len(returns) / (len(returns) - 1)
    return (jax.lax.stop_gradient(advantage) * chosen).sum(axis=1).mean()


def terms(adapters, model, batch):
    """The loss, the constrained KL, and each completion's reward and KL."""
    policy = log_probabilities(model, adapters, batch["features"])
    chosen = jnp.take_along_axis(policy, batch["tokens"][:, :, None], axis=2)[:, :, 0]
    kl = (jnp.exp(policy) * (policy - batch["reference"])).sum(axis=2)  # Exact at each position, given the text so far.
    each = {"reward": batch["reward"].sum(axis=1), "kl": kl.sum(axis=1)}
    loss = alx.Measurement(-each["reward"].mean(), surrogate=-reinforce(chosen, from_here_on(batch["reward"])))
    # The adapters move the KL at each position directly, and the later ones through the token that is chosen.
    value = each["kl"].mean()
    return loss, {"kl": alx.Measurement(value, surrogate=value + reinforce(chosen, from_here_on(kl) - kl))}, each


def train(key, model, adapters, task, duals, updates=UPDATES):
    """The trained adapters, the last duals, and each update's multiplier, rewards and KLs."""
    schedule = optax.warmup_cosine_decay_schedule(0.0, LEARNING_RATE, updates // 10, updates, LEARNING_RATE / 10)
    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule))

    @jax.jit
    def step(key, model, adapters, opt_state, duals):
        batch = roll_out(key, model, adapters, task)
        (_, each), grads, duals = alx.value_and_grad(terms, has_aux=True)(adapters, duals, model, batch)
        changes, opt_state = tx.update(grads, opt_state)
        return optax.apply_updates(adapters, changes), opt_state, duals, each

    opt_state, history = tx.init(adapters), []
    for update in (bar := trange(updates, desc="Training")):
        adapters, opt_state, duals, each = step(jax.random.fold_in(key, update), model, adapters, opt_state, duals)
        history.append(jax.device_get({**each, "multiplier": duals["kl"].multiplier}))
        bar.set_postfix({name: f"{value.mean():.3f}" for name, value in history[-1].items()})
    return adapters, duals, jax.tree.map(lambda *rows: np.stack(rows), *history)


@jax.jit
def try_out(key, model, adapters, task):
    batch = roll_out(key, model, adapters, task)
    return {"tokens": batch["tokens"], **terms(adapters, model, batch)[2]}


def evaluate(key, model, adapters, task, batches=HELD_OUT_BATCHES):
    """Fresh completions, with the reward and the KL of each."""
    tried = [
        jax.device_get(try_out(jax.random.fold_in(key, index), model, adapters, task))
        for index in trange(batches, desc="Sampling", leave=False)
    ]
    return jax.tree.map(lambda *parts: np.concatenate(parts), *tried)


def mean_and_error(values):
    return f"{values.mean():.3f} +/- {values.std(ddof=1) / len(values) ** 0.5:.3f}"


def show(title, tokenizer, tried):
    print(f"{title}, over {len(tried['kl'])} completions:")
    print(f"  reward {mean_and_error(tried['reward'])}, KL {mean_and_error(tried['kl'])}")
    for prompt, tokens in zip(PROMPTS * 2, tried["tokens"], strict=False):
        print(f"  {prompt + tokenizer.decode(tokens.tolist(), skip_special_tokens=False)!r}")


def start(name, seed):
    """The model, its tokenizer, fresh adapters, the task, and keys for training and for evaluation."""
    model, tokenizer = gpt2.load(name)
    init_key, *keys = jax.random.split(jax.random.key(seed), 3)
    return model, tokenizer, gpt2.init_adapters(init_key, model, ADAPTED_BLOCKS, RANK), make_task(tokenizer), keys


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2 on the Hugging Face hub, or a folder")
    parser.add_argument("--budget", type=float, default=3.0, help="nats per completion")
    parser.add_argument("--updates", type=int, default=UPDATES)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    model, tokenizer, adapters, task, (train_key, test_key) = start(args.model, args.seed)
    show("Before", tokenizer, evaluate(test_key, model, adapters, task))
    adapters, duals, _ = train(train_key, model, adapters, task, {"kl": alx.at_most(args.budget)}, args.updates)
    after = evaluate(test_key, model, adapters, task)
    show("After", tokenizer, after)
    print(f"\nThe KL is {after['kl'].mean() / args.budget:.0%} of its budget of {args.budget:g}.")
    print(f"\nFrom the last training batches:\n{alx.report(duals)}")


if __name__ == "__main__":
    main()
