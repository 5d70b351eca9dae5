"""Fit, account and name, by the first release and by this checkout: release.py [MODEL] [RECIPE]

RECIPE is a shipped name, whose text today is given to both, or a TOML file. They run side by side,
each on one thread, on the builtin corpus and at every boundary. Times are the processor's.
"""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

RELEASE = "7ef83c9"
ROOT = Path(__file__).resolve().parent.parent


def measure(name, recipe):
    import numpy as np
    import scipy.linalg

    import babel_lens as bl

    # The release's ICA inverts a rotation by an SVD, which often fails, and never uses the result.
    scipy.linalg.pinv = lambda rotation, **_: np.linalg.inv(rotation)
    model, corpus, seconds = bl.load_model(name), bl.Corpus.builtin(), {}

    def timed(job, *arguments):
        start, result = time.process_time(), job(*arguments)
        seconds[job.__name__] = time.process_time() - start
        print(bl.__path__[0], seconds, file=sys.stderr)  # in case a later job fails
        return result

    lens = timed(bl.BabelLens.fit, model, corpus, recipe)
    account, lexicon = timed(lens.account, corpus), timed(lens.name, corpus)
    return {
        "seconds": seconds | {"together": sum(seconds.values())},
        "ranks": [lens.rank(b) for b in lens.boundaries],
        "verdicts": [str(cell.verdict) for cell in account.cells],
        "named": f"{sum(entry.named for entry in lexicon)} of {len(lexicon)}",
    }


def run(code, name, recipe):
    command = [sys.executable, __file__, "--measure", name, recipe]
    own = {"PYTHONPATH": str(code), "OMP_NUM_THREADS": "1"}
    output = subprocess.check_output(command, env=os.environ | own)
    return json.loads(output.splitlines()[-1])


def compare(name="gpt2", recipe="demo"):
    recipe = recipe if Path(recipe).is_file() else ROOT / "recipes" / f"{recipe}.toml"
    with TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        archive = subprocess.check_output(["git", "archive", RELEASE], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        old, new = pool.map(lambda code: run(code, name, recipe), (folder, ROOT))
    for job, then in old["seconds"].items():
        now = new["seconds"][job]
        print(f"{job:<9} {then:6.0f} s, now {now:5.0f} s: {then / now:.2f}x")
    print(f"ranks     {old['ranks']}\nnow       {new['ranks']}")
    print(f"their sum changes by {sum(new['ranks']) / sum(old['ranks']) - 1:+.1%}")
    same = sum(a == b for a, b in zip(old["verdicts"], new["verdicts"], strict=True))
    print(f"verdicts  the same in {same} of {len(old['verdicts'])} cells")
    print(f"named     {old['named']}, now {new['named']}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        print(json.dumps(measure(*sys.argv[2:])))
    else:
        compare(*sys.argv[1:])
