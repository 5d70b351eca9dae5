"""Is an entity's order, or its role, readable from its own token or from the whole sentence?

Each sentence has a woman's and a man's name, in either order, in the active or the passive. Probes
are trained on one family of templates, verbs and names, and tested on another.
"""

from itertools import product

import torch
from gpt2_setup import model, record
from study import block_mean

from babel_lens.extensions import Examples, Finding, Probe, run

FAMILIES = [
    (
        ["Yesterday {} {} {} at work.", "Yesterday {} was {} by {} at work."],
        "helped called followed thanked",
        "Mary Sarah Emma Anna Laura Julia Alice Susan Karen Helen",
        "John David Peter James Robert Paul Mark Tom Kevin Brian",
    ),
    (
        ["I heard that {} had {} {} twice.", "I heard that {} had been {} by {} twice."],
        "visited warned hired praised",
        "Linda Rachel Emily Jane Nancy Lisa Amy Kate Maria Diana",
        "George Henry Frank Steve Adam Eric Jack Daniel Simon Martin",
    ),
]
BOUNDARIES = 0, 2, 4, 6, 8, 10, 12


def build(templates, verbs, women, men):
    pairs = enumerate(zip(women.split(), men.split(), strict=True))
    cases = list(product(pairs, verbs.split(), (False, True), (False, True)))
    texts = [
        templates[passive].format(*((her, verb, him) if first else (him, verb, her)))
        for (_, (her, him)), verb, passive, first in cases
    ]
    tokens = model.to_tokens(texts, padding_side="right")
    words = tokens != model.tokenizer.bos_token_id
    her, him = (
        tokens == torch.tensor([[model.to_single_token(f" {case[0][1][i]}")] for case in cases])
        for i in (0, 1)
    )
    cluster, passive, first = torch.tensor([[c[0][0], *c[2:]] for c in cases]).T
    spans = {"her token": her, "the sentence": words}
    labels = {"order": first == 1, "role": first != passive}  # she is first; she is the agent
    mask = words | (torch.arange(tokens.shape[1]) == 0)
    examples = {
        (label, span): Examples(tokens, spans[span], labels[label], cluster, mask)
        for label, span in product(labels, spans)
    }
    return examples, (her | him).nonzero()[:, 1].view(-1, 2)


(train, _), (test, places) = (build(*family) for family in FAMILIES)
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
