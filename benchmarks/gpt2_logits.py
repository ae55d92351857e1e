"""Check the logits of examples/gpt2.py against those of `transformers`, on the real checkpoint.

It needs the `lm` extra, torch and transformers. Run from the repository's root: python -m benchmarks.gpt2_logits
"""

import argparse

import jax
import numpy as np
import torch
import transformers

from examples import gpt2

TEXT = "The movie was a little long, but its last 20 minutes (set in Zürich) made up for that. Would I go again? Yes!"
RELATIVE_TOLERANCE = 1e-5  # Of the greatest logit: some 100 roundings in float32.


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    name = parser.parse_args().model
    model, tokenizer = gpt2.load(name)
    tokens = np.array([tokenizer.encode(TEXT).ids])
    assert tokens[0].tolist() == transformers.AutoTokenizer.from_pretrained(name)(TEXT)["input_ids"]
    with torch.no_grad():
        reference = transformers.AutoModelForCausalLM.from_pretrained(name).eval()(torch.tensor(tokens)).logits.numpy()
    with jax.default_matmul_precision("highest"):
        error, size = abs(np.asarray(jax.jit(gpt2.logits)(model, tokens)) - reference).max(), abs(reference).max()
    print(f"transformers {transformers.__version__}, {tokens.size} tokens")
    print(f"The greatest difference is {error:.2g}, and the greatest logit in size {size:.3g}.")
    assert error <= RELATIVE_TOLERANCE * size


if __name__ == "__main__":
    main()
