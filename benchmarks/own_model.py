"""From a bare model to a named, priced boundary, beside the estimate of what that will take.

    own_model.py MODEL BOUNDARY [builtin | chats] [RECIPE] [FOLDER]

`chats` are made from WikiText-2: a question about each article, answered by one of its paragraphs.
It comes from the hub, or from the folder that BABEL_PAPER_DATA names.
"""

import os
import re
import resource
import sys
import threading
import time
from contextlib import suppress
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory

START = time.perf_counter()
QUESTIONS = "Tell me about {}.", "What do you know of {}?", "Can you write a paragraph on {}?"


def chats(bl):
    paper, asked = bl.Corpus.paper(os.environ.get("BABEL_PAPER_DATA")), cycle(QUESTIONS)
    prose = paper.regimes["prose"].text
    prose = re.sub(r" @(.)@ | ([,.;:)]|'s)|(\() ", r"\1\2\3", prose)  # WikiText spaces these out
    for line in filter(None, map(str.strip, prose.split("\n"))):
        if heading := re.fullmatch("= ([^=]+) =", line):
            title = heading[1]
        elif len(line) > 200:
            question = {"role": "user", "content": next(asked).format(title)}
            yield [question, {"role": "assistant", "content": line}]


def watch(folder, sizes):
    while True:
        with suppress(FileNotFoundError):
            sizes.append(sum(path.stat().st_size for path in Path(folder).rglob("*")))
        time.sleep(0.2)


def measure(name, boundary, text="builtin", recipe="quick", out=None):
    import babel_lens as bl

    corpus = bl.Corpus.from_texts(list(chats(bl))) if text == "chats" else bl.Corpus.builtin()
    model, where = bl.load_model(name), {"out": out, "boundaries": int(boundary)}
    plan, seconds, sizes = bl.plan(model, corpus, recipe, boundaries=int(boundary)), {}, []
    print(f"Loaded and estimated after {time.perf_counter() - START:.0f} s.")
    threading.Thread(target=watch, args=(out, sizes), daemon=True).start()

    def timed(job, *arguments):
        start, result = time.perf_counter(), job(*arguments, **where)
        seconds[job.__name__] = time.perf_counter() - start
        return result

    lens = timed(bl.BabelLens.fit, model, corpus, recipe)
    account, lexicon = timed(lens.account, corpus), timed(lens.name, corpus)
    lens.report(Path(out, "report.html"))
    whole = time.perf_counter() - START
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # Linux counts in KiB
    rows = [(f"{job}, s", plan.seconds[job], real) for job, real in seconds.items()]
    rows += [("together, s", sum(plan.seconds.values()), sum(seconds.values()))]
    rows += [("memory, MB", plan.memory / 1e6, memory / 1e6)]
    rows += [("disk, MB", plan.disk / 1e6, max(sizes) / 1e6)]
    print(account, lexicon.overview(), sep="\n")
    for entry in sorted(lexicon, key=lambda entry: -entry.score)[:12]:
        print(f"{entry.id:<8} {entry.score:.2f}  {entry.label}")
    for what, estimate, real in rows:
        print(f"{what:<12} {real:7.0f}, estimated {estimate:7.0f}: {estimate / real:.2f}x")
    print(f"From Python's start to the report: {whole:.0f} s.")


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        measure(*sys.argv[1:], **({} if len(sys.argv) > 5 else {"out": folder}))
