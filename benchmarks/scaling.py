"""Time and peak memory of a fit, as its text grows tenfold: scaling.py [MODEL]

Each size runs in a process of its own. Only the fit text differs; `moments` is the pass over it.
"""

import multiprocessing
import resource
import sys
import time
from unittest import mock

import babel_lens as bl
from babel_lens.data.recipe import Recipe
from babel_lens.fit import compact

SIZES = 16_384, 163_840


def measure(name, tokens):
    model, recipe = bl.load_model(name), Recipe.load("demo").model_dump(exclude_none=True)
    recipe["basis"]["tokens"] = tokens
    moments, seconds = compact.gather_moments, []

    def timed(*arguments):
        start, found = time.perf_counter(), moments(*arguments)
        seconds.append(time.perf_counter() - start)
        return found

    start = time.perf_counter()
    with mock.patch.object(compact, "gather_moments", timed):
        bl.BabelLens.fit(model, bl.Corpus.builtin(), recipe)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20  # Linux counts in KiB
    whole = time.perf_counter() - start
    print(f"{tokens:>7,} tokens: moments {sum(seconds):.1f} s, fit {whole:.1f} s, {peak:.2f} GiB")


if __name__ == "__main__":
    for size in SIZES:
        arguments = (sys.argv[1:] or ["EleutherAI/pythia-70m"])[0], size
        process = multiprocessing.get_context("spawn").Process(target=measure, args=arguments)
        process.start()
        process.join()
