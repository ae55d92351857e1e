"""The language-model example, on a tiny random checkpoint. Nothing is downloaded."""

import itertools
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from scipy import special
from tokenizers import Tokenizer, models, pre_tokenizers

from examples import gpt2, kl_budget
from tests.helpers import close

WORDS = ["?", "The", "My", "This", "movie", "food", "day", "book", "was", "is", "good", "great"]
WIDTH, HEADS, BLOCKS, EPSILON = 8, 2, 3, 1e-3


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("gpt2"), np.random.default_rng(0)
    shapes = {"wte.weight": (len(WORDS), WIDTH), "wpe.weight": (16, WIDTH), "ln_f.weight": WIDTH, "ln_f.bias": WIDTH}
    layers = {"ln_1": (1,), "ln_2": (1,), "attn.c_attn": (1, 3), "attn.c_proj": (1, 1)}
    for index, (layer, widths) in itertools.product(
        range(BLOCKS), {**layers, "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}.items()
    ):
        shapes[f"h.{index}.{layer}.weight"] = [WIDTH * width for width in widths]
        shapes[f"h.{index}.{layer}.bias"] = WIDTH * widths[-1]
    weights = {f"transformer.{name}": random.normal(0, 0.5, shape).astype("f4") for name, shape in shapes.items()}
    save_file(weights, folder / "model.safetensors")
    config = {"model_type": "gpt2", "n_layer": BLOCKS, "n_head": HEADS, "layer_norm_epsilon": EPSILON}
    (folder / "config.json").write_text(json.dumps(config))
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def model(folder):
    return gpt2.load(folder)[0]


@pytest.fixture(scope="module")
def adapters():
    random = np.random.default_rng(1)
    shapes = {"down": (4 * WIDTH, 2), "up": (2, WIDTH)}
    return [{name: random.normal(0, 0.5, shape).astype("f4") for name, shape in shapes.items()} for _ in range(2)]


def numpy_logits(folder, tokens, adapters=()):
    """GPT-2 on one text, in float64, a position and a head at a time, with the adapters merged into the weights."""
    w = {name.removeprefix("transformer."): v.astype(float) for name, v in load_file(folder / gpt2.FILES[1]).items()}
    for index, adapter in enumerate(adapters, BLOCKS - len(adapters)):
        w[f"h.{index}.mlp.c_proj.weight"] += adapter["down"] @ adapter["up"]

    def norm(name, x):
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + EPSILON)
        return x * w[f"{name}.weight"] + w[f"{name}.bias"]

    def dense(name, x):
        return x @ w[f"{name}.weight"] + w[f"{name}.bias"]

    x = w["wte.weight"][tokens] + w["wpe.weight"][: len(tokens)]
    for h in (f"h.{index}" for index in range(BLOCKS)):
        q, k, v = np.split(dense(f"{h}.attn.c_attn", norm(f"{h}.ln_1", x)), 3, axis=1)
        attended = np.zeros_like(x)
        for t, part in itertools.product(range(len(tokens)), np.split(np.arange(WIDTH), HEADS)):
            attended[t, part] = special.softmax(k[: t + 1, part] @ q[t, part] / len(part) ** 0.5) @ v[: t + 1, part]
        x = x + dense(f"{h}.attn.c_proj", attended)
        u = dense(f"{h}.mlp.c_fc", norm(f"{h}.ln_2", x))
        x = x + dense(f"{h}.mlp.c_proj", u / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (u + 0.044715 * u**3))))
    return norm("ln_f", x) @ w["wte.weight"].T


def test_logits_match_numpy(folder, model):
    tokens = np.random.default_rng(2).integers(len(WORDS), size=(2, 7))
    close(jax.jit(gpt2.logits)(model, tokens), [numpy_logits(folder, text) for text in tokens], 1e-4)


def test_cached_sampling_draws_from_the_adapted_model(folder, model, adapters):
    count, prompt = 4000, [1, 4, 8]

    @jax.jit
    def run(model, adapters):
        tokens, features = gpt2.sample(jax.random.key(0), model, adapters, np.tile(prompt, (count, 1)), 2)
        return tokens, gpt2.head(model, gpt2.top(model, adapters, features[:1]))[0]

    tokens, logits = jax.device_get(run(model, adapters))
    close(logits, numpy_logits(folder, [*prompt, tokens[0, 0]], adapters), 1e-4)
    for first in range(len(WORDS)):
        chances = special.softmax(numpy_logits(folder, [*prompt, first], adapters), axis=1)
        expected = count * chances[-2, first] * chances[-1]
        seen = np.bincount(tokens[tokens[:, 0] == first, 1], minlength=len(WORDS))
        assert (abs(seen - expected) <= 4 * np.sqrt(expected + 1)).all()


def test_a_checkpoint_that_cannot_be_used_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    with pytest.raises(FileNotFoundError, match="lacks model.safetensors, tokenizer.json"):
        gpt2.load(tmp_path)
    for file in gpt2.FILES:
        (tmp_path / file).touch()
    with pytest.raises(ValueError, match="of type 'llama'"):
        gpt2.load(tmp_path)
    for setting, value in {
        "activation_function": "relu",
        "scale_attn_weights": False,
        "scale_attn_by_inverse_layer_idx": True,
        "tie_word_embeddings": False,
    }.items():
        (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2", setting: value}))
        with pytest.raises(ValueError, match=f"has {setting}={value!r}"):
            gpt2.load(tmp_path)


@pytest.mark.slow
def test_the_reward_and_the_kl_and_their_gradients_are_unbiased(model, adapters, monkeypatch):
    """With three words and two tokens, every text and every batch of two texts can be listed."""
    monkeypatch.setattr(kl_budget, "LENGTH", 2)
    model, praise = model.replace(tokens=model.tokens[:3]), np.array([0, 2])
    texts = np.array([[0, 1, *pair] for pair in itertools.product(range(3), repeat=2)])
    rewards = np.array([len({*text[-2:]} & {*praise}) for text in texts], "f4")
    features, _ = gpt2.block(model, model.blocks[0], None, gpt2.embed(model, texts[:, :-1]))

    def log_chances(adapters):
        logits = gpt2.head(model, gpt2.top(model, adapters, features))
        return jnp.take_along_axis(jax.nn.log_softmax(logits[:, -2:]), texts[:, -2:, None], 2).sum((1, 2))

    def exact(adapters):
        policy = log_chances(adapters)
        values = -jnp.exp(policy) @ rewards, jnp.exp(policy) @ (policy - log_chances([None, None]))
        return values, values

    monkeypatch.setattr(gpt2, "sample", lambda *_: (jnp.asarray(texts[:, -2:]), features))
    every = kl_budget.roll_out(None, model, adapters, (None, praise))

    def mean_over_batches(adapters):
        def estimate(rows):
            loss, values, _ = kl_budget.terms(adapters, model, jax.tree.map(lambda array: array[rows], every))
            return (loss.surrogate, values["kl"].surrogate), (loss.value, values["kl"].value)

        batches = np.array(list(itertools.product(range(len(texts)), repeat=2)))
        chances = jax.lax.stop_gradient(jnp.exp(log_chances(adapters)[batches].sum(1)))
        return jax.tree.map(lambda values: chances @ values, jax.vmap(estimate)(batches))

    close(*(jax.jit(jax.jacrev(f, has_aux=True))(adapters) for f in (mean_over_batches, exact)), 1e-5)


@pytest.mark.slow
def test_the_example_raises_the_reward_and_holds_the_kl_back(folder, capsys, monkeypatch):
    monkeypatch.setattr(kl_budget, "PRAISE", "good great")
    monkeypatch.setattr(kl_budget, "LEARNING_RATE", 0.01)  # This model is a hundredth as wide.
    with jax.numpy_dtype_promotion("standard"):  # Optax's Adam needs it.
        kl_budget.main(["--model", str(folder), "--budget", "0.1", "--updates", "600"])
    before, after = np.array(re.findall(r"reward (\S+) .* KL (\S+) ", capsys.readouterr().out), float)
    assert before[1] == 0 and 0.05 <= after[1] <= 0.15
    assert after[0] >= before[0] + 0.05
