"""Is an entity's order, or its role, readable from its own token or from the whole sentence?

Probes are trained on one family of sentences.py, and tested on another.
"""

from itertools import product

import torch
from gpt2_setup import model, record
from sentences import FAMILIES
from study import block_mean

from babel_lens.extensions import Examples, Finding, Probe, run

BOUNDARIES = 0, 2, 4, 6, 8, 10, 12


def build(family):
    texts, women, men, *columns = zip(*family.sentences(), strict=True)
    cluster, first, acts = map(torch.tensor, columns)
    tokens = model.to_tokens(list(texts), padding_side="right")
    words = tokens != model.tokenizer.bos_token_id
    her, him = (
        tokens == torch.tensor([[model.to_single_token(f" {name}")] for name in names])
        for names in (women, men)
    )
    spans = {"her token": her, "the sentence": words}
    labels = {"order": first, "role": acts}
    mask = words | (torch.arange(tokens.shape[1]) == 0)
    examples = {
        (label, span): Examples(tokens, spans[span], labels[label], cluster, mask)
        for label, span in product(labels, spans)
    }
    return examples, (her | him).nonzero()[:, 1].view(-1, 2)


(train, _), (test, places) = map(build, FAMILIES[:2])
sentences = test["order", "her token"]
_, cache = model.run_with_cache(
    sentences.tokens, names_filter=lambda n: "pattern" in n, logits_to_keep=1
)


def attention(bench):
    """From the second name to the first, in the block that leads to this boundary."""
    if bench.boundary:
        pattern = cache[f"blocks.{bench.boundary - 1}.attn.hook_pattern"]
        paid = pattern[torch.arange(len(places)), :, places[:, 1], places[:, 0]]
        by_pair = paid.mean(1).view(len(sentences.clusters.unique()), -1).mean(1)
        notes = {"strongest head": paid.mean(0).max(), "if even": (1 / (places[:, 1] + 1)).mean()}
        yield Finding("mean over heads", block_mean(by_pair), notes=notes)


def probes(bench):
    for key in train:
        yield from Probe(" from ".join(key), train[key], test[key])(bench)


record("entities", {"findings": lambda: run(model, [probes, attention], BOUNDARIES)})
