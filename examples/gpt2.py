"""GPT-2 in plain JAX, with low-rank adapters and a key-value cache. It reads Hugging Face checkpoints."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
from flax import struct
from flax.traverse_util import unflatten_dict
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

FILES = ["config.json", "model.safetensors", "tokenizer.json"]
# The settings that change the logits, and the values that this code computes. The first of each is the default.
SUPPORTED = {
    "activation_function": ("gelu_new", "gelu_pytorch_tanh"),  # Two names for GELU's approximation by tanh.
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "tie_word_embeddings": (True,),
}


class Model(struct.PyTreeNode):
    """Frozen weights. Pass them to a jitted function as an argument, or XLA compiles them in as constants."""

    tokens: jax.Array
    positions: jax.Array
    blocks: list[dict]
    final_norm: dict
    heads: int = struct.field(pytree_node=False)
    epsilon: float = struct.field(pytree_node=False)


def load(name):
    """The model and its tokenizer, from a folder or else by name from the Hugging Face hub."""
    folder = Path(name if Path(name).is_dir() else snapshot_download(str(name), allow_patterns=FILES))
    if missing := [file for file in FILES if not (folder / file).is_file()]:
        raise FileNotFoundError(f"{name} lacks {', '.join(missing)}. Give a GPT-2 checkpoint that has {FILES}.")
    config = json.loads((folder / "config.json").read_text())
    if config.get("model_type") != "gpt2":
        raise ValueError(f"{name} is of type {config.get('model_type')!r}. Give a checkpoint of type 'gpt2'.")
    for setting, values in SUPPORTED.items():
        if config.get(setting, values[0]) not in values:
            raise ValueError(f"{name} has {setting}={config[setting]!r}. Give a checkpoint that has {values[0]!r}.")
    saved = load_file(folder / "model.safetensors")
    flat = {key.removeprefix("transformer."): jnp.asarray(value, jnp.float32) for key, value in saved.items()}
    weights = unflatten_dict(flat, sep=".")
    model = Model(
        tokens=weights["wte"]["weight"],
        positions=weights["wpe"]["weight"],
        blocks=[weights["h"][str(index)] for index in range(config["n_layer"])],
        final_norm=weights["ln_f"],
        heads=config["n_head"],
        epsilon=config["layer_norm_epsilon"],
    )
    return model, Tokenizer.from_file(str(folder / "tokenizer.json"))


def init_adapters(key, model, blocks, rank):
    """An adapter on the MLP's output in each of the top `blocks` blocks. At first they change nothing."""
    inner, width = model.blocks[0]["mlp"]["c_proj"]["weight"].shape
    return [
        {"down": jax.random.normal(key, (inner, rank)) / inner**0.5, "up": jnp.zeros((rank, width))}
        for key in jax.random.split(key, blocks)
    ]


def dense(layer, x):
    return x @ layer["weight"] + layer["bias"][None, None]


def norm(model, layer, x):
    x = (x - x.mean(axis=2, keepdims=True)) * jax.lax.rsqrt(x.var(axis=2, keepdims=True) + model.epsilon)
    return x * layer["weight"][None, None] + layer["bias"][None, None]


def block(model, weights, adapter, x, cache=None, start=0):
    """One block on x, of shape (batch, time, width). With a cache, x is the part of a text from `start` on."""
    projected = dense(weights["attn"]["c_attn"], norm(model, weights["ln_1"], x))
    query, key, value = jnp.split(projected.reshape(*x.shape[:2], 3 * model.heads, -1), 3, axis=2)
    if cache is not None:
        cache = key, value = jax.tree.map(
            lambda old, new: jax.lax.dynamic_update_slice_in_dim(old, new, start, axis=1), cache, (key, value)
        )
    is_past = jnp.arange(key.shape[1])[None] <= start + jnp.arange(x.shape[1])[:, None]
    attended = jax.nn.dot_product_attention(query, key, value, mask=is_past[None, None])
    x = x + dense(weights["attn"]["c_proj"], attended.reshape(x.shape))
    inner = jax.nn.gelu(dense(weights["mlp"]["c_fc"], norm(model, weights["ln_2"], x)))
    x = x + dense(weights["mlp"]["c_proj"], inner)
    return (x if adapter is None else x + inner @ adapter["down"] @ adapter["up"]), cache


def embed(model, tokens, start=0):
    return model.tokens[tokens] + model.positions[start + jnp.arange(tokens.shape[1])][None]


def head(model, x):
    return jnp.einsum("btw,vw->btv", norm(model, model.final_norm, x), model.tokens)


def top(model, adapters, x):
    """The top blocks, one for each entry of `adapters`. An entry of None leaves its block as pretrained."""
    for weights, adapter in zip(model.blocks[-len(adapters) :], adapters, strict=True):
        x, _ = block(model, weights, adapter, x)
    return x


def logits(model, tokens):
    """The pretrained model's logits for the token after each of `tokens`, of shape (batch, time)."""
    return head(model, top(model, [None] * len(model.blocks), embed(model, tokens)))


def draw(key, logits):
    """A token for each row. `jax.random.categorical` would make a random number for every token of the vocabulary."""
    keys = jax.random.split(key, len(logits))
    return jax.vmap(lambda key, p: jax.random.choice(key, len(p), p=p))(keys, jax.nn.softmax(logits))


def sample(key, model, adapters, prompts, length):
    """`length` more tokens for each prompt, at temperature 1, and the features that entered the top blocks.

    The lower blocks have no adapters, so these features serve both the adapted and the pretrained model:
    `head(model, top(model, adapters, features))[:, -length:]` are the logits that the tokens were drawn from.
    """
    frozen = len(model.blocks) - len(adapters)
    (batch, given), width = prompts.shape, model.tokens.shape[1]

    def read(tokens, caches, start):
        x, updated = embed(model, tokens, start), []
        for index, adapter in enumerate([None] * frozen + adapters):
            if index == frozen:
                features = x
            x, cache = block(model, model.blocks[index], adapter, x, caches[index], start)
            updated.append(cache)
        return x, features, updated

    def extend(carry, position):
        token, caches = carry
        x, features, caches = read(token, caches, position)
        token = draw(jax.random.fold_in(key, position), head(model, x)[:, 0])[:, None]
        return (token, caches), (token[:, 0], features[:, 0])

    empty = jnp.zeros((batch, given - 1 + length, model.heads, width // model.heads))
    _, early, caches = read(prompts[:, :-1], [(empty, empty)] * len(model.blocks), 0)
    _, (tokens, late) = jax.lax.scan(extend, (prompts[:, -1:], caches), given - 1 + jnp.arange(length))
    return tokens.T, jnp.concatenate([early, late.swapaxes(0, 1)], axis=1)
