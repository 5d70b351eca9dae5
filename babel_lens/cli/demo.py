"""`babel-lens demo`."""

import json
import textwrap
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import babel_lens as bl
from babel_lens.cli.common import Device, Json, load_on, path_option, save_heatmap, show, tell

RECIPE = "demo"
BOUNDARY = 6
SENTENCE = "The old captain knew the storm would sink his"
QUESTION = "When Mary and John went to the store, {} gave a drink to"
PROMPT, CONCEPT = "Yesterday I went to the", "weddings"

READ = f"""1. What is in GPT-2's residual stream? These are the strongest channels, or directions,
after {BOUNDARY} blocks. Look at ' storm': z is how many standard deviations its channel stands
from its mean."""
EXPLAIN = f"""2. Why does it follow "{QUESTION.format("John")}" with " Mary", and not " John"? The
prompt is set against one in which Mary gives the drink. Look for the word ' Mary' among the causes,
and at "patch": the share of the difference that the top items make when really patched in."""
STEER = f"""3. Can I make it talk about {CONCEPT}? The push is made from that word alone. Look at
the right-hand text: it has the same prompt and the same random numbers as the left."""
FIT = f"""4. So far the channels came with the package. Now a toy-sized set is fitted at boundary
{BOUNDARY}, and the stream is replaced by what they keep of it. Look at its KL, the change in the
model's predictions: it passes if that is below the floor, which is what meaningless noise costs."""
NEXT = """Open {report} to explore GPT-2's channels. Then try:
  babel-lens read "Any sentence of yours"
  babel-lens explain "The Eiffel Tower is in the city of"
  babel-lens steer "My plan for today is" --concept "the ocean"
  babel-lens build EleutherAI/pythia-70m --boundary 3 --corpus builtin --out my-lens"""


def demo(
    out: Annotated[Path, path_option("Where to save.")] = Path("babel-demo"),
    device: Device = "cpu",
    as_json: Json = False,
) -> None:
    """Start here: read, explain and steer GPT-2, and get a report."""
    from babel_lens.steer.side_by_side import continue_both

    def step(what: str, make: Callable[[], Any]) -> Any:
        if not as_json:
            print(f"\n{textwrap.fill(what, 100)}\n", flush=True)
        result = make()
        if not as_json:
            show(result, as_json)
        return result

    def explain() -> "bl.Explanation":
        prompt, baseline = (QUESTION.format(giver) for giver in ("John", "Mary"))
        return lens.explain(prompt, " Mary", against=" John", baseline=baseline, boundary=10)

    def steer() -> Any:
        hooks = bl.concept(lens, CONCEPT).hooks(prompt=PROMPT)
        both = continue_both(model, PROMPT, hooks, 30, 0.7, 0)
        return replace(both, concept=CONCEPT)

    def fit() -> "bl.Account":
        corpus = bl.Corpus.builtin()
        own = bl.BabelLens.fit(model, corpus, RECIPE, out=out, boundaries=BOUNDARY)
        return own.account(corpus, out=out, boundaries=BOUNDARY)

    out.mkdir(parents=True, exist_ok=True)
    tell("Loading GPT-2. The first time, that downloads 550 MB.")
    model = load_on("gpt2", device)
    lens = bl.BabelLens.from_pretrained(model)
    results = {
        "reading": step(READ, lambda: lens.read(SENTENCE, BOUNDARY)),
        "explanation": step(EXPLAIN, explain),
        "steering": step(STEER, steer),
        "account": step(FIT, fit),
    }
    save_heatmap(results["account"], out)
    ending = NEXT.format(report=lens.report(out / "report.html"))
    if as_json:
        print(json.dumps({key: result.to_dict() for key, result in results.items()}, indent=1))
    (tell if as_json else print)(f"\n{ending}")
