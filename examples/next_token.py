"""A language model learns each site's way of writing. Only its last block trains.

The messages are made up. Needs transformers. Run: python examples/next_token.py
"""

import random

from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer

import fedsim

PRETRAINED = "distilbert/distilgpt2"
DRUGS, TIMES = ["aspirin", "insulin", "iron"], ["at night", "twice a day", "with food"]


def messages(site, count, tokenizer):
    """A list will do for a Dataset. The model shifts the labels itself."""
    source = random.Random(site)
    texts = (f"please take the {source.choice(DRUGS)} {source.choice(TIMES)}" for _ in range(count))
    return [{"input_ids": each, "labels": each} for each in map(tokenizer.encode, texts)]


def next_token_accuracy(outputs, labels):
    return (outputs.logits[:, :-1].argmax(-1) == labels[:, 1:]).float().mean(1)


def perplexity(outputs, labels):
    losses = functional.cross_entropy(outputs.logits[:, :-1].mT, labels[:, 1:], reduction="none")
    return losses.mean(1).exp()


def study(pretrained=PRETRAINED, count=400):
    """The arguments of `fedsim.run`."""

    def network():
        model = AutoModelForCausalLM.from_pretrained(pretrained).requires_grad_(False)
        model.transformer.h[-1].requires_grad_(True)
        return model

    tokenizer = AutoTokenizer.from_pretrained(pretrained)
    return {
        "data": {site: messages(site, count, tokenizer) for site in ("north", "south", "east")},
        "model": network,
        "metrics": {"accuracy": next_token_accuracy, "perplexity": perplexity},
        # Where a metric is shared under noise, it is clipped: from 0 to 1 unless told otherwise.
        "overrides": {"training.metric_bounds": {"perplexity": (1, 100)}},
    }


if __name__ == "__main__":
    result = fedsim.run(**study(), epsilon=3, progress=True)
    print(result.metrics, result.folder)
