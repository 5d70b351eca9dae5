"""Peak memory and time to read and split a corpus of some size, with GPT-2 loaded.

Usage: python benchmarks/corpora.py MEGABYTES [jsonl | csv | parquet]
"""

import json
import multiprocessing
import random
import resource
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

import babel_lens as bl
from babel_lens.data.texts import shipped_documents

WORDS = 400  # in a document


def write(path: Path, megabytes: float) -> None:
    """English words in a random order, so that no document repeats."""
    words, rng, texts, size = " ".join(shipped_documents()).split(), random.Random(0), [], 0
    while size < megabytes * 1e6:
        texts.append(" ".join(rng.choices(words, k=WORDS)))
        size += len(texts[-1])
    table = pd.DataFrame({"text": texts})
    if path.suffix == ".jsonl":
        table.to_json(path, orient="records", lines=True)
    elif path.suffix == ".csv":
        table.to_csv(path)
    else:
        table.to_parquet(path, row_group_size=10_000)


def peak_mb() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1000


def main(megabytes: str, kind: str = "jsonl") -> None:
    with TemporaryDirectory() as folder:
        path = Path(folder, f"corpus.{kind}")
        writer = multiprocessing.Process(target=write, args=(path, float(megabytes)))
        writer.start()  # in a process of its own, so that its memory is not counted
        writer.join()
        lens = bl.BabelLens.from_pretrained(bl.load_model("gpt2"))
        before, start = peak_mb(), time.process_time()
        tokens = lens.splits(bl.Corpus.from_files(path))["corpus"].fit.numel()
    seconds = round(time.process_time() - start, 1)
    print(json.dumps({"before": before, "peak": peak_mb(), "seconds": seconds, "tokens": tokens}))


if __name__ == "__main__":
    main(*sys.argv[1:])
