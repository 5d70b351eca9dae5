"""`babel-lens demo`."""

import json
import textwrap
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import babel_lens as bl
from babel_lens.cli.common import Device, Json, load_on, path_option, require_free, show, tell

BOUNDARY = 6
SPARSE = 3  # one shipped document in this many is read for passages, to keep the demo short
SENTENCE = "The old captain knew the storm would sink his"
QUESTION = "When Mary and John went to the store, {} gave a drink to"
PROMPT, CONCEPT = "Yesterday I went to the", "weddings"

TRACE = f"""1. Which heads and MLPs make GPT-2 follow "{QUESTION.format("John")}" with " Mary", and
not " John"? The prompt is set against one in which Mary gives the drink. This needs no fit, so it
works on any model. The first lines are the verdict of a real test, and then come the steps."""
READ = f"""2. What is in the residual stream? These are the strongest channels, or directions,
after {BOUNDARY} blocks. Look at ' storm': z is how many standard deviations its channel stands
from its mean."""
EXPLAIN = """3. Which parts of the stream made it say " Mary"? Look for that word among the causes,
and at "patch": the share of the difference that the top items make when really patched in."""
STEER = f"""4. Can I make it talk about {CONCEPT}? The push is made from that word alone. Look at
the right-hand text: it has the same prompt and the same random numbers as the left."""
NEXT = """Open {circuit} to click through the circuit,
and {report} to explore GPT-2's channels. Then try:
  babel-lens trace --pairs my-pairs.csv --model EleutherAI/pythia-70m --report my-circuit.html
  babel-lens read "Any sentence of yours"
  babel-lens explain "The Eiffel Tower is in the city of"
  babel-lens steer "My plan for today is" --concept "the ocean\""""


def demo(
    out: Annotated[Path, path_option("Where to save.")] = Path("babel-demo"),
    device: Device = "cpu",
    as_json: Json = False,
) -> None:
    """Start here: trace, read, explain and steer GPT-2, and get two pages."""
    from babel_lens.data.texts import shipped_documents
    from babel_lens.steer.side_by_side import continue_both

    def step(what: str, make: Callable[[], Any]) -> Any:
        if not as_json:
            print(f"\n{textwrap.fill(what, 100)}\n", flush=True)
        result = make()
        if not as_json:
            show(result, as_json)
        return result

    def steer() -> Any:
        hooks = bl.concept(lens, CONCEPT).hooks(prompt=PROMPT)
        return replace(continue_both(model, PROMPT, hooks, 30, 0.7, 0), concept=CONCEPT)

    pages = {kind: out / f"{kind}.html" for kind in ("circuit", "report")}
    for kind, page in pages.items():
        require_free(page, kind)
    tell("Loading GPT-2. The first time, that downloads 550 MB.")
    model = load_on("gpt2", device)
    lens = bl.BabelLens.from_pretrained(model)
    prompt, baseline = (QUESTION.format(giver) for giver in ("John", "Mary"))
    asked: dict[str, Any] = {"answer": " Mary", "against": " John", "baseline": baseline}
    results = {
        "circuit": step(TRACE, lambda: bl.trace(model, prompt, **asked)),
        "reading": step(READ, lambda: lens.read(SENTENCE, BOUNDARY)),
        "explanation": step(EXPLAIN, lambda: lens.explain(prompt, boundary=10, **asked)),
        "steering": step(STEER, steer),
    }
    tell("\nWriting the pages. GPT-2 first reads some text to find passages in.")
    results["circuit"].report(pages["circuit"], text=shipped_documents()[::SPARSE])
    lens.report(pages["report"])
    if as_json:
        print(json.dumps({key: result.to_dict() for key, result in results.items()}, indent=1))
    (tell if as_json else print)(f"\n{NEXT.format(**pages)}")
