"""`babel-lens demo`."""

import json
from pathlib import Path
from typing import Annotated

import babel_lens as bl
from babel_lens.cli.common import load_on, save_heatmap, show, tell
from babel_lens.cli.options import Device, Json, path_option

RECIPE = "demo"
DEMO_SENTENCE = "The old captain knew the storm would sink his"
DEMO_PROMPT = "Yesterday we went to see the"
DEMO_CHANNEL = "b6.112"  # the military


def demo(
    out: Annotated[Path, path_option("Where to save.")] = Path("babel-demo"),
    device: Device = "cpu",
    as_json: Json = False,
) -> None:
    """Fit and price a small codec of GPT-2; then read and steer with the frozen one."""
    from babel_lens.speak.side_by_side import side_by_side

    model, corpus = load_on("gpt2", device), bl.Corpus.builtin()
    priced = bl.BabelLens.fit(model, corpus, RECIPE, out=out).account(corpus, out=out)
    save_heatmap(priced, out)
    lens = bl.BabelLens.from_pretrained(model)
    tell(f"The frozen codec's report is in {lens.report(out / 'report.html')}")
    results = {
        "account": priced,
        "reading": lens.read(DEMO_SENTENCE, 6),
        "steering": side_by_side(lens, DEMO_PROMPT, [DEMO_CHANNEL], 8, 24, 0.7, 0),
    }
    if as_json:
        print(json.dumps({key: result.to_dict() for key, result in results.items()}, indent=1))
        return
    for result in results.values():
        show(result, as_json)
        print()
