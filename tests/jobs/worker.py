"""One of torchrun's workers: worker.py OUT FOLDER_OF_TEXTS [STEP_TO_DIE_AFTER]"""

import os
import signal
import sys
from pathlib import Path

import torch
from conftest import PAPER_RECIPE, RECIPE, REGIMES, tiny_model

import babel_lens as bl
from babel_lens._jobs import job, workers
from babel_lens._model import runner
from babel_lens.fit import gradients

out, texts, *last_step = sys.argv[1:]
runner.rough_dtype = gradients.rough_dtype = lambda device: torch.float32
job.SAVE_EVERY = 2


def logged(write):
    def wrapped(path, *content):
        write(path, *content)
        with Path(out, f"worker-{os.environ['RANK']}.log").open("a") as log:
            print(path.relative_to(out), file=log)
        if last_step and not workers.is_first() and path.name.startswith(last_step[0]):
            os.kill(os.getpid(), signal.SIGKILL)

    return wrapped


job.write_bytes = logged(job.write_bytes)
workers.join()
model = tiny_model()
corpus = bl.Corpus.from_files({name: Path(texts, f"{n}.txt") for n, name in enumerate(REGIMES)})
for name, recipe in [("compact", RECIPE), ("paper", PAPER_RECIPE)]:
    lens = bl.BabelLens.fit(model, corpus, recipe, out=Path(out, name))
    lens.account(corpus, out=Path(out, name))
    lens.name(corpus, out=Path(out, name))
