"""Behaviours of a chat model: `bl.concept` beside `steering-vectors` at equal KL, and prompting.

    python benchmarks/steering_chats.py OUT

The behaviours and their rules are in chats.toml. Each step is kept in the folder OUT, and a rerun
goes on from there. It needs `pip install --no-deps steering-vectors==0.12.2`.
"""

import argparse
import re
import time
import tomllib
import warnings
from functools import cache, partial
from pathlib import Path

import torch
import transformers
from steering_sampler import Sample, Sampler, keeper, per_token
from steering_vectors import mean_aggregator, record_activations

import babel_lens as bl
from babel_lens.data.texts import padded
from babel_lens.steer.examples import last_reply, shared

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NATS, TOKENS = 0.5, 40
# Where the baseline reads, and its boundary. Each behaviour gets the one that scores best on it.
BASELINES = ("reply", 15), ("reply", 23), ("parting", 19)

parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("out", type=Path)
parser.add_argument("--set", default="test", choices=["test", "tuning"])
parser.add_argument("--every", type=int, default=1, help="Take every nth behaviour.")
parser.add_argument("--samples", type=int, default=2, help="For each request.")
parser.add_argument("--methods", nargs="+", default=["ours", "baseline", "prompting"])
options = parser.parse_args()

spec = tomllib.loads(Path(__file__).with_name("chats.toml").read_text("utf-8"))
behaviours = dict(list(spec[options.set].items())[:: options.every])
requests, kept = spec["requests"][options.set], keeper(options.out)
model = bl.load_model(MODEL)
sampler = Sampler(model)
lm = sampler.lm


def chat(request: str, reply: str | None = None) -> list[dict]:
    turns = {"user": request, "assistant": reply}
    return [{"role": role, "content": text} for role, text in turns.items() if text]


def pairs(name: str) -> tuple[list, list]:
    replies, case = behaviours[name]["replies"], behaviours[name].get("case", "strip")
    ours, plain = [], []
    for number, (request, a, b) in enumerate(spec["examples"]):
        reply = replies[number % len(replies)].format(a=a, b=b)
        ours.append(chat(request, getattr(reply, case)()))
        plain.append(chat(request, f"{a} {b}"))
    return ours, plain


def marks(name: str, samples: list[Sample]) -> torch.Tensor:
    """The shares that count, that have the behaviour, that answer, and that loop."""
    found = []
    for one, answer in zip(samples, [*requests.values()] * options.samples, strict=False):
        has = bool(re.search(behaviours[name]["rule"], one.text + "<end>" * one.ended))
        answers = bool(re.search(answer, one.text, re.IGNORECASE))
        found.append([has and answers and not one.loops, has, answers, one.loops])
    return torch.tensor(found).float().mean(0)


PROMPTS = list(map(chat, requests))


def trial(boundary: int, vectors: torch.Tensor) -> tuple[torch.Tensor, list[list[Sample]]]:
    """The pushes at the dose, and the samples by which their sizes were last corrected."""
    push = sampler.dosed(PROMPTS[::3], boundary, vectors, 24, NATS)
    samples = sampler(PROMPTS, boundary, push, TOKENS, seed=1)
    return sampler.corrected(push, samples, NATS), samples


def steered(boundary: int, push: torch.Tensor) -> list[Sample]:
    return sampler(PROMPTS * options.samples, boundary, push, TOKENS)[0]


def from_concept(key: str, make) -> list[Sample]:
    def train() -> dict:
        start = time.process_time()
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always", UserWarning)
            idea = make()
        seconds, notes = time.process_time() - start, [str(one.message) for one in said]
        about = {"validation": idea.validation.to_dict(), "seconds": seconds, "warnings": notes}
        print(key, idea.boundary, about, flush=True)
        return {"boundary": idea.boundary, "vector": idea.vector.tolist(), **about}

    found = kept(f"{key} vector", train)
    return steered(found["boundary"], trial(found["boundary"], torch.tensor([found["vector"]]))[0])


def ours(name: str) -> list[Sample]:
    examples, against = pairs(name)
    return from_concept(name, partial(bl.concept, model, name, examples=examples, against=against))


def instruction(name: str) -> list[Sample]:
    return from_concept(
        f"{name}, told", partial(bl.concept, model, behaviours[name]["instruction"])
    )


@torch.no_grad()
def differences() -> dict[str, list]:
    """The library's difference of means: over the replies, or at the token where they part."""
    depth, layers = max(b for _, b in BASELINES), [b - 1 for _, b in BASELINES]
    plain = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16).eval()
    plain.model.layers = plain.model.layers[:depth]

    def read(chats: list) -> tuple[list, dict]:
        replies = [last_reply(lm, one) for one in chats]
        tokens, mask = padded([reply.row for reply in replies])
        with record_activations(plain, layer_nums=layers) as seen:
            plain(tokens, attention_mask=mask, logits_to_keep=1, use_cache=False)
        return replies, seen

    def states(side: tuple[list, dict], parts: list[int], where: str, b: int) -> torch.Tensor:
        rows = zip(side[1][b - 1][0].float(), side[0], parts, strict=True)
        own = [(x[len(reply.lead) : len(reply.row)], part) for x, reply, part in rows]
        return torch.stack([x[part] if where == "parting" else x.mean(0) for x, part in own])

    against, found = read(pairs(next(iter(behaviours)))[1]), {str(b): [] for _, b in BASELINES}
    for name in behaviours:
        sides = read(pairs(name)[0]), against
        both = zip(sides[0][0], against[0], strict=True)
        parts = [shared(a.ids.tolist(), b.ids.tolist()) for a, b in both]
        for where, b in BASELINES:
            vector = mean_aggregator()(*(states(side, parts, where, b) for side in sides))
            found[str(b)].append(vector.tolist())
    return found


@cache
def baseline_trials(b: int) -> list[dict]:
    def run() -> list[dict]:
        vectors = torch.tensor(kept("differences", differences)[str(b)])
        pushes, samples = trial(b, vectors * (3 * b + 5) / vectors.norm(dim=1, keepdim=True))
        each = zip(behaviours, pushes.tolist(), samples, strict=True)
        return [{"push": push, "marks": marks(name, some).tolist()} for name, push, some in each]

    return kept(f"baseline at {b}", run)


def baseline(name: str) -> list[Sample]:
    tried = {b: baseline_trials(b)[list(behaviours).index(name)] for _, b in BASELINES}
    best = max(tried, key=lambda b: tried[b]["marks"][:2])
    return steered(best, torch.tensor([tried[best]["push"]]))


def prompting(name: str) -> list[Sample]:
    told = [chat(f"{request}\n\n{behaviours[name]['instruction']}") for request in requests]
    return sampler(told, lm.n_layers, torch.zeros(1, lm.d_model), TOKENS)[0]


def samples_of(key: str, compute) -> list[Sample]:
    return [Sample(**one) for one in kept(key, lambda: list(map(vars, compute())))]


METHODS = {method.__name__: method for method in (ours, baseline, prompting, instruction)}
plain = samples_of("plain", partial(steered, lm.n_layers, torch.zeros(1, lm.d_model)))
found = {"unsteered": dict.fromkeys(behaviours, plain)} | {
    key: {name: samples_of(f"{name}, {key}", partial(METHODS[key], name)) for name in behaviours}
    for key in options.methods
}
print(f"| Behaviour | {' | '.join(found)} |")
for name in behaviours:
    cells = [(marks(name, some[name]), per_token(some[name], "kl")) for some in found.values()]
    print(f"| {name} |", *(f"{m[0]:.2f} ({m[1]:.2f} have it, KL {kl:.2f}) |" for m, kl in cells))
print("\n| Method | Count | Have it | Answer | Loop | KL | Surprisal |")
for key, some in found.items():
    shares = torch.stack([marks(*each) for each in some.items()]).mean(0).tolist()
    means = [sum(per_token(s, k) for s in some.values()) / len(some) for k in ("kl", "surprisal")]
    print(f"| {key} |", *(f"{value:.2f} |" for value in shares + means))
