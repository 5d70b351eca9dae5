"""Text that a model writes itself: seeded, and kept on disk so that every job sees the same."""

import re
from functools import cache
from itertools import cycle, islice
from typing import Any

import torch
from filelock import FileLock
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from babel_lens._jobs import storage
from babel_lens._jobs.progress import track
from babel_lens._model import Chat, LanguageModel, Runner, generate
from babel_lens._model.checkpoints import job_key
from babel_lens.data.texts import shipped_documents, shipped_requests

LENGTH = 128  # tokens; many short samples cover more topics than a few long ones
BATCH = 32  # each has its own seed, so asking for more samples changes none of the earlier ones
SETTINGS: dict[str, Any] = {"temperature": 0.8, "top_k": 50}
OPENING = re.compile(r"(\s*\S+){1,4}")
UNFINISHED = re.compile(r"(?<=[.!?\n])[^.!?\n]+\Z")


def own_chats(lm: LanguageModel, count: int) -> list[Chat]:
    """The first `count` of the shipped requests, each with the model's reply."""
    asked = [[{"role": "user", "content": request}] for request in shipped_requests()]
    replies = _continued(lm, [lm.encode(lm.render(chat)) for chat in asked], count)
    return [
        [*chat, {"role": "assistant", "content": reply.strip()}]
        for chat, reply in zip(cycle(asked), replies)
    ]


def own_documents(lm: LanguageModel, count: int) -> list[str]:
    """How the model goes on from the first words of `count` of the shipped documents."""
    matches = map(OPENING.match, shipped_documents()[: count + BATCH])
    openings = [found[0] for found in matches if found]
    start = torch.tensor([lm.start_token])
    rests = _continued(lm, [torch.cat([start, lm.encode(text)]) for text in openings], count)
    return [opening + rest for opening, rest in zip(cycle(openings), rests)]


def _continued(lm: LanguageModel, prompts: list[Tensor], count: int) -> list[str]:
    if count < 1:
        return []
    folder, model = storage.cache_folder("samples"), job_key(lm)
    folder.mkdir(parents=True, exist_ok=True)
    texts, queue, runner = [], cycle(prompts), cache(lambda: Runner(lm.model))
    for seed in track(range(-(-count // BATCH)), "the model writes"):
        rows = [prompt[-lm.n_ctx // 2 :] for prompt in islice(queue, BATCH)]
        key = storage.digest([model, [row.tolist() for row in rows], seed, LENGTH, SETTINGS])
        path = folder / f"{key}.json"
        with FileLock(path.with_suffix(".lock")), lm.bare():  # unlike devices must get one text
            if not path.exists():
                storage.write_json(path, "samples", _written(runner(), rows, seed))
        texts += storage.read_json(path, "samples", list[str])
    return texts[:count]


def _written(runner: Runner, rows: list[Tensor], seed: int) -> list[str]:
    """Each continuation, up to its end token or else to its last whole sentence."""
    lm, ids = runner.lm, pad_sequence(rows, True, padding_value=-1, padding_side="left")
    most, ends = min(LENGTH, lm.n_ctx - ids.shape[1]), set(lm.end_tokens)
    options = dict[str, Any](SETTINGS, max_new_tokens=most, seed=seed, stop_at_eos=bool(ends))
    written = generate(runner, ids.clamp(min=0), mask=ids >= 0, **options)
    texts = []
    for row in written[:, ids.shape[1] :].tolist():
        end = next((place for place, token in enumerate(row) if token in ends), None)
        text = lm.decode(row[:end], special=False)
        texts.append(UNFINISHED.sub("", text) if end is None else text)
    return texts
