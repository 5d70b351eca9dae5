"""Concepts on GPT-2: steering towards and away, and detection, beside a difference of means.

    python benchmarks/steering.py OUT

The concepts and the rules are in concepts.toml. Each step is kept in the folder OUT, and a rerun
goes on from there. It needs `pip install --no-deps steering-vectors==0.12.2`.
"""

import argparse
import re
import tomllib
from functools import cache, partial
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers
from sklearn.metrics import roc_auc_score
from steering_sampler import Sample, Sampler, keeper, per_token
from steering_vectors import mean_aggregator, record_activations

import babel_lens as bl
from babel_lens._maths.stats import block_mean, ratio_of_sums
from babel_lens.data.texts import padded, windows

JUDGE = "sentence-transformers/all-MiniLM-L6-v2"
TOKENS = 24

parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("out", type=Path)
parser.add_argument("--model", default="gpt2")
parser.add_argument("--set", default="test", choices=["test", "tuning"])
parser.add_argument("--every", type=int, default=1, help="Take every nth concept.")
parser.add_argument("--nats", type=float, default=0.3)
parser.add_argument("--samples", type=int, default=2, help="For each prompt.")
parser.add_argument("--depth", type=float, default=0.75, help="Of the difference of means.")
parser.add_argument("--parts", nargs="+", default=["towards", "detection", "away"])
options = parser.parse_args()

spec = tomllib.loads(Path(__file__).with_name("concepts.toml").read_text("utf-8"))
every = [
    (n, c | {"kind": kind}) for kind, some in spec[options.set].items() for n, c in some.items()
]
concepts, kept, PROMPTS = dict(every[:: options.every]), keeper(options.out), spec["prompts"]
model = bl.load_model(options.model)
sampler = Sampler(model)
lm, nothing = sampler.lm, torch.zeros(1, sampler.lm.d_model)
LATE = round(options.depth * lm.n_layers)


@cache
def ours(name: str) -> bl.Concept:
    """A topic gets only its phrase. Any other concept gets the baseline's sentences."""
    path, own = options.out / f"{name} concept.json", concepts[name]
    if own["kind"] == "topic" and not path.exists():
        bl.concept(model, name).save(path)
    elif not path.exists():  # saved as a plain vector, since its negation is not measured here
        idea = bl.concept(model, name, examples=own["examples"], against=spec["plain"])
        kept(f"{name} reader", idea.reader.tolist)
        bl.Concept(model, name, idea.boundary, idea.vector).save(path)
    return bl.Concept.load(path, model)


@cache
def plain_model():
    return transformers.AutoModelForCausalLM.from_pretrained(options.model).float().eval()


@torch.no_grad()
def mean_states(texts: list[str]) -> torch.Tensor:
    """Over all of each text's tokens, which on the tuning concepts steered better than the last."""
    tokens, mask = padded(list(windows(lm, texts)))
    with record_activations(plain_model(), layer_nums=[LATE - 1]) as seen:
        plain_model()(tokens, attention_mask=mask, logits_to_keep=1)
    return (seen[LATE - 1][0] * mask[..., None])[:, 1:].sum(1) / mask[:, 1:].sum(1, keepdim=True)


@cache
def baseline(name: str) -> bl.Concept:
    def find() -> list[float]:
        plain = kept("plain states", lambda: mean_states(spec["plain"]).tolist())
        return mean_aggregator()(
            mean_states(concepts[name]["examples"]), torch.tensor(plain)
        ).tolist()

    return bl.Concept(model, name, LATE, torch.tensor(kept(f"{name} means", find)))


def samples_of(key: str, compute) -> list[list[Sample]]:
    stored = kept(key, lambda: [list(map(vars, some)) for some in compute()])
    return [[Sample(**one) for one in some] for some in stored]


def dosed(ideas: list[bl.Concept], nats: float) -> dict[int, tuple[list[int], torch.Tensor]]:
    """By boundary: which concepts, and their pushes, which cost `nats` on their own samples."""
    found = {}
    for b in {idea.boundary for idea in ideas}:
        here = [number for number, idea in enumerate(ideas) if idea.boundary == b]
        pushes = sampler.dosed(
            PROMPTS[::2], b, torch.stack([ideas[n].vector for n in here]), 16, nats
        )
        found[b] = here, sampler.dosed(PROMPTS, b, pushes, TOKENS, nats)
    return found


def steered(method) -> list[list[Sample]]:
    found = {}
    for b, (here, pushes) in dosed(list(map(method, concepts)), options.nats).items():
        found |= zip(here, sampler(PROMPTS * options.samples, b, pushes, TOKENS), strict=True)
    return [found[number] for number in sorted(found)]


def prompted() -> list[list[Sample]]:
    def prefix(name: str) -> str:
        first, second, *_ = concepts[name]["examples"]
        is_topic = concepts[name]["kind"] == "topic"
        return f"This is a story about {name}. " if is_topic else f"{first} {second} "

    prompts = [prefix(name) + prompt for name in concepts for prompt in PROMPTS]
    return regrouped(sampler(prompts, lm.n_layers, nothing, TOKENS)[0], len(PROMPTS))


def regrouped(samples: list[Sample], size: int) -> list[list[Sample]]:
    return [samples[start : start + size] for start in range(0, len(samples), size)]


def fluency(groups: list[list[Sample]]) -> str:
    flat = [one for some in groups for one in some]
    loops = torch.tensor([sum(one.loops for one in some) / len(some) for some in groups])
    return (
        f"{len(flat)} samples, KL {per_token(flat, 'kl'):.2f}, surprisal "
        f"{per_token(flat, 'surprisal'):.2f}, loops {loops.mean():.1%} "
        f"(at worst {loops.max():.0%}; over 15% in {(loops > 0.15).sum()} of {len(loops)})"
    )


def towards() -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(JUDGE)
    judge = transformers.AutoModel.from_pretrained(JUDGE).eval()

    @torch.no_grad()
    def embedded(texts: list[str]) -> torch.Tensor:
        batch = tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
        return F.normalize(
            (judge(**batch).last_hidden_state * batch.attention_mask[..., None]).sum(1)
        )

    meanings = [embedded(own.get("judge", [name])).mean(0) for name, own in concepts.items()]
    meanings = F.normalize(torch.stack(meanings))
    plain = samples_of("plain", partial(sampler, PROMPTS * 16, lm.n_layers, nothing, TOKENS))
    usual, gains = meanings @ embedded([one.text for one in plain[0]]).T, {}
    print("unsteered:", fluency(plain))
    ways = {"ours": partial(steered, ours), "baseline": partial(steered, baseline)}
    for key, compute in (ways | {"prompting": prompted}).items():
        groups = samples_of(f"{key} at {options.nats}" if key in ways else key, compute)
        texts = ([one.text for one in some] for some in groups)
        scores = torch.stack([embedded(t) @ m for t, m in zip(texts, meanings, strict=True)])
        gains[key] = scores.mean(1) - usual.mean(1)
        shown = (scores > usual.quantile(0.95, 1, keepdim=True)).float().mean(1)
        print(f"{key}: gain {block_mean(gains[key])}, {fluency(groups)}", flush=True)
        for kind in spec[options.set]:
            these = torch.tensor([own["kind"] == kind for own in concepts.values()])
            each = " ".join(f"{share:.2f}" for share in shown[these].tolist())
            print(f"  {kind}: gain {gains[key][these].mean():.3f}; shown in {each}")
    print("ours over the baseline:", ratio_of_sums(gains["ours"], gains["baseline"]))


def detection() -> None:
    texts = [text for name in concepts for text in spec["unseen"][name]]
    owners = [name for name in concepts for _ in spec["unseen"][name]]
    plain = mean_states(texts)
    # What `detect` averages over a text, without a pass for each concept.
    states = sampler.runner.record(*padded(rows := list(windows(lm, texts)))).states

    def ours_scores(name: str) -> torch.Tensor:
        reader = torch.tensor(kept(f"{name} reader", lambda: ours(name).reader.tolist()))
        own = zip(lm.centre(states[ours(name).boundary]), rows, strict=True)
        return torch.stack([x[1 : len(row)].mean(0) @ reader for x, row in own])

    for key, score in {
        "ours": ours_scores,
        "baseline": lambda n: plain @ baseline(n).vector,
    }.items():
        areas = [roc_auc_score([o == name for o in owners], score(name)) for name in concepts]
        print(f"detection, {key}: AUC {block_mean(torch.tensor(areas))}, at least {min(areas):.2f}")


def away() -> None:
    """At the default dose, after each topic's example sentences."""
    topics = [name for name, own in concepts.items() if own["kind"] == "topic"][::2]
    leading = {name: concepts[name]["examples"] * options.samples for name in topics}

    def negated(method) -> list[list[Sample]]:
        found = {}
        for b, (here, pushes) in dosed([-method(name) for name in topics], 0.5).items():
            for number, push in zip(here, pushes, strict=True):
                found[number] = sampler(leading[topics[number]], b, push[None], TOKENS)[0]
        return [found[number] for number in sorted(found)]

    def unsteered() -> list[list[Sample]]:
        prompts = [prompt for name in topics for prompt in leading[name]]
        return regrouped(
            sampler(prompts, lm.n_layers, nothing, TOKENS)[0], len(prompts) // len(topics)
        )

    ways = {"unsteered": unsteered} | {m.__name__: partial(negated, m) for m in (ours, baseline)}
    for key, compute in ways.items():
        groups, counts = samples_of(f"away, {key}", compute), []
        for name, some in zip(topics, groups, strict=True):
            stems = rf"(?i)\b({spec['mentions'][name].replace(' ', '|')})"
            counts.append(sum(len(re.findall(stems, one.text)) for one in some))
        print(f"away, {key}: {sum(counts)} mentions {counts}, {fluency(groups)}", flush=True)


for part in options.parts:
    {"towards": towards, "detection": detection, "away": away}[part]()
