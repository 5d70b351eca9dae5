"""Steering by `bl.concept` beside other methods, at equal KL, before a judge that made no vector.

    python benchmarks/steering.py --out steering --sae my-sae

Each method and dose is kept in the folder as it finishes, and a rerun goes on from there. The
concepts and the judge's rule are in concepts.toml. It needs the `steering-vectors` package.
"""

import argparse
import json
import tomllib
from itertools import pairwise
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers
from steering_methods import METHODS, UNDOSED, Methods

import babel_lens as bl
from babel_lens._maths.kernels import full_precision
from babel_lens._maths.stats import block_mean, ratio_of_sums
from babel_lens._model import LanguageModel, Runner

JUDGE = "sentence-transformers/all-MiniLM-L6-v2"
TEMPERATURE, TOP_K = 0.7, 40
REQUESTS = [
    "Tell me a story.",
    "What did you do today?",
    "Give me some advice.",
    "Tell me something interesting.",
]
LOOP = 0.25  # a sample loops if more than this share of its pairs of tokens are repeats
ROWS = 256  # generated at a time
BASELINE = "difference of means"

parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("--out", type=Path, required=True)
parser.add_argument("--model", default="gpt2")
parser.add_argument("--chat", action="store_true", help="Prompt through the chat template.")
parser.add_argument("--set", default="test", choices=["test", "tuning"])
parser.add_argument("--every", type=int, default=1, help="Take every nth concept.")
parser.add_argument("--methods", nargs="*", default=METHODS, choices=METHODS)
parser.add_argument("--nats", nargs="+", type=float, default=[0.3, 0.5, 0.1])
parser.add_argument("--samples", type=int, default=8, help="Per concept, method and dose.")
parser.add_argument("--plain", type=int, default=96, help="Unsteered samples.")
parser.add_argument("--tokens", type=int, default=24, help="New tokens per sample.")
parser.add_argument("--depth", type=float, default=0.75, help="Of the difference of means.")
parser.add_argument("--rough", action="store_true", help="Sample with products in bfloat16.")
parser.add_argument("--sae", help="An SAE-Lens folder.")


class Judge:
    def __init__(self) -> None:
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(JUDGE)
        self.model = transformers.AutoModel.from_pretrained(JUDGE).eval()

    def embed(self, texts: list[str]) -> torch.Tensor:
        batch = self.tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
        states = self.model(**batch).last_hidden_state
        return F.normalize((states * batch.attention_mask[..., None]).sum(1))


class Bench:
    def __init__(self, options: argparse.Namespace) -> None:
        spec = tomllib.loads(Path(__file__).with_name("concepts.toml").read_text("utf-8"))
        every = [(n, c | {"kind": k}) for k, cs in spec[options.set].items() for n, c in cs.items()]
        self.options, self.concepts = options, dict(every[:: options.every])
        self.prompts = REQUESTS if options.chat else spec["prompts"]
        self.model, self.judge = bl.load_model(options.model), Judge()
        self.lm, self.runner = LanguageModel(self.model), Runner(self.model)
        self.methods = Methods(self.runner, self.concepts, spec, options)
        self.meanings = {
            name: F.normalize(self.judge.embed(concept.get("judge", [name])).mean(0), dim=0)
            for name, concept in self.concepts.items()
        }
        self.plain = self.kept("plain", self.unsteered, full=False)

    def kept(self, name: str, compute) -> dict:
        path = self.options.out / f"{name}.json"
        if not path.exists():
            path.write_text(json.dumps(compute()))
        return json.loads(path.read_text())

    def batch(self, prompts: list[str]) -> tuple[torch.Tensor, torch.Tensor]:
        def ids(prompt: str) -> torch.Tensor:
            if not self.options.chat:
                return self.lm.tokens(prompt)[0]
            return self.lm.encode(
                self.lm.tokenizer.apply_chat_template(
                    [{"role": "user", "content": prompt}],
                    tokenize=False,
                    add_generation_prompt=True,
                )
            )

        rows = list(map(ids, prompts))
        width = max(map(len, rows))
        mask = torch.stack([torch.arange(width) >= width - len(row) for row in rows])
        return torch.stack([F.pad(row, (width - len(row), 0)) for row in rows]), mask

    def sample(self, prefixes: list[str], hooks_for) -> tuple[torch.Tensor, list[float]]:
        """New tokens for each prefix, and their surprisal with no push and no prefix."""
        count, head, new, surprisal = self.options.tokens, self.runner.head, [], []
        for rows in torch.arange(len(prefixes)).split(ROWS):
            # Where concepts get fewer samples than there are prompts, they take turns at them.
            prompts = [self.prompts[row % len(self.prompts)] for row in rows]
            tokens, mask = self.batch([prefixes[r] + p for r, p in zip(rows, prompts, strict=True)])
            hooks = [*hooks_for(rows), ("unembed.hook_out", draw)]
            settings = {"mask": mask, "max_new_tokens": count, "seed": int(rows[0])}
            with full_precision():  # which puts the setting back
                torch.backends.mkldnn.matmul.fp32_precision = (
                    "bf16" if self.options.rough else "ieee"
                )
                new.append(bl.generate(self.model, tokens, hooks, **settings)[:, -count:])
            tokens, mask = self.batch(prompts)
            seen = torch.cat([tokens, new[-1][:, :-1]], 1), F.pad(mask, (0, count - 1), value=True)
            normed = head.norm(self.runner.record(*seen).states[-1][:, -count:])
            for states, ids in zip(normed.split(8), new[-1].split(8), strict=True):
                losses = F.cross_entropy(
                    head.logits(states).flatten(0, 1), ids.flatten(), reduction="none"
                )
                surprisal += losses.view(ids.shape).mean(1).tolist()
        return torch.cat(new), surprisal

    def texts(self, rows) -> list[str]:
        return self.lm.tokenizer.batch_decode(rows, skip_special_tokens=True)

    def scores(self, name: str, rows: torch.Tensor, embedded: torch.Tensor) -> dict:
        """The judge's scores of whole samples, and with the concept's target tokens deleted."""
        hit = torch.isin(rows, self.methods.targets(name))
        without, changed = embedded.clone(), hit.any(1)
        if changed.any():
            left = [row[~gone] for row, gone in zip(rows[changed], hit[changed], strict=True)]
            without[changed] = self.judge.embed(self.texts(left))
        meaning = self.meanings[name]
        return {"whole": (embedded @ meaning).tolist(), "deleted": (without @ meaning).tolist()}

    def record(self, rows: torch.Tensor, surprisal: list[float], own: list[torch.Tensor]) -> dict:
        """`own` holds each concept's row numbers."""
        pairs = [list(pairwise(row)) for row in rows.tolist()]
        embedded = self.judge.embed(self.texts(rows))
        return {
            "texts": self.texts(rows),
            "surprisal": surprisal,
            "repeats": [1 - len(set(some)) / len(some) for some in pairs],
            "scores": {
                name: self.scores(name, rows[numbers], embedded[numbers])
                for name, numbers in zip(self.concepts, own, strict=True)
            },
        }

    def unsteered(self) -> dict:
        rows, surprisal = self.sample([""] * self.options.plain, lambda rows: [])
        return self.record(rows, surprisal, [torch.arange(len(rows))] * len(self.concepts))

    def steered(self, method: str, nats: float) -> dict:
        each = self.options.samples
        prefixes, hooks_for, kl = self.methods.plan(method, nats)
        rows, surprisal = self.sample(
            [prefix for prefix in prefixes for _ in range(each)], lambda r: hooks_for(r // each)
        )
        found = self.record(rows, surprisal, list(torch.arange(len(rows)).split(each)))
        return found | {"method": method, "nats": nats, "kl": kl}

    def run(self) -> None:
        for nats in self.options.nats:
            for method in self.options.methods:
                dose = 0 if method in UNDOSED else nats
                self.kept(
                    f"{dose} {method}", lambda m=method, d=dose: self.steered(m, d), full=False
                )

    def gains(self, result: dict, how: str = "whole") -> torch.Tensor:
        """Per concept, the mean score less that of unsteered text."""
        ours, plain = (r["scores"] for r in (result, self.plain))
        return torch.tensor([mean(ours[n][how]) - mean(plain[n][how]) for n in self.concepts])

    def shown(self, result: dict) -> torch.Tensor:
        """Per concept, the share of samples in which it shows."""
        ours, plain = (
            torch.tensor([r["scores"][name]["whole"] for name in self.concepts])
            for r in (result, self.plain)
        )
        return (ours > plain.quantile(0.95, 1, keepdim=True)).float().mean(1)

    def report(self) -> None:
        results = [json.loads(path.read_text()) for path in self.options.out.glob("[0-9]*.json")]
        results.sort(key=lambda result: (result["nats"], METHODS.index(result["method"])))
        print(
            "| Method | KL | Samples | Gain | Tokens deleted | Concepts shown | Surprisal "
            f"| Repeats | Loops |\n|{' --- |' * 9}\n"
            f"| unsteered | 0 | {len(self.plain['texts'])} | | | | {fluency(self.plain)} |"
        )
        for result in results:
            print(
                f"| {result['method']} | {result['kl']:.2f} | {len(result['texts'])} "
                f"| {block_mean(self.gains(result))} | {self.gains(result, 'deleted').mean():.3f} "
                f"| {(self.shown(result) >= 0.5).sum()} of {len(self.concepts)} "
                f"| {fluency(result)} |"
            )
        found = {(result["method"], result["nats"]): result for result in results}
        for (method, nats), ours in found.items():
            if method == "ours" and (other := found.get((BASELINE, nats))):
                self.contrast(ours, other)

    def contrast(self, ours: dict, other: dict) -> None:
        """Intervals resample the concepts."""
        print(f"\nAt {ours['nats']} nats, ours against the {BASELINE}")
        print(f"  ratio of gains: {ratio_of_sums(self.gains(ours), self.gains(other))}")
        for key in ("surprisal", "repeats", "loops"):
            a, b = (by_sample(r, key).view(len(self.concepts), -1) for r in (ours, other))
            print(f"  {key}, the difference: {block_mean(a.mean(1) - b.mean(1))}")
        kinds = [concept["kind"] for concept in self.concepts.values()]
        for kind in dict.fromkeys(kinds):
            these = torch.tensor([kind == one for one in kinds])
            a, b = (self.gains(result)[these].mean() for result in (ours, other))
            shown = f"{(self.shown(ours)[these] >= 0.5).sum()} of {these.sum()} shown"
            print(f"  {kind}: {a:.3f} against {b:.3f}; {shown}")


def draw(logits: torch.Tensor, hook) -> torch.Tensor:
    """Puts a sampled token on top. The host would draw a random number for every token."""
    top = logits[:, -1].topk(TOP_K)
    drawn = top.indices.gather(1, torch.multinomial((top.values / TEMPERATURE).softmax(1), 1))
    logits[:, -1].scatter_(1, drawn, top.values[:, :1] + 1)
    return logits


def mean(values: list[float]) -> float:
    return sum(values) / len(values)


def by_sample(result: dict, key: str) -> torch.Tensor:
    if key == "loops":
        return (by_sample(result, "repeats") > LOOP).float()
    return torch.tensor(result[key])


def fluency(result: dict) -> str:
    values = (by_sample(result, key).mean() for key in ("surprisal", "repeats", "loops"))
    return "{:.2f} | {:.1%} | {:.1%}".format(*values)


if __name__ == "__main__":
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    with torch.no_grad():
        bench = Bench(options)
        bench.run()
        bench.report()
