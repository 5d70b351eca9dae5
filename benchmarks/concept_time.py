"""How long a phrase takes on GPT-2, and a behaviour on a chat model."""

import time
import tomllib
from pathlib import Path

import torch

import babel_lens as bl


def timed(what, function):
    start = time.perf_counter()
    result = function()
    print(f"{what}: {(seconds := time.perf_counter() - start):.1f} s")
    return result, seconds


print(f"{torch.get_num_threads()} threads")
model = bl.load_model("gpt2")
lens = bl.BabelLens.from_pretrained(model)
idea, _ = timed("the first concept", lambda: bl.concept(lens, "volcanoes"))
timed("its first dose", idea.hooks)
timed("a second concept, from the bare model", lambda: bl.concept(model, "fashion"))
timed("a negation", lambda: -idea)

model = bl.load_model("HuggingFaceTB/SmolLM2-135M-Instruct")
rows = tomllib.loads(Path(__file__).with_name("chats.toml").read_text("utf-8"))["examples"]
examples, against = (
    [
        [
            {"role": "user", "content": request},
            {"role": "assistant", "content": form.format(*parts)},
        ]
        for request, *parts in rows
    ]
    for form in ("- {}\n- {}", "{} {}")
)
texts = [model.tokenizer.apply_chat_template(chat, tokenize=False) for chat in examples + against]


def one_pass():
    model(texts, prepend_bos=False, return_type="loss").backward()
    model.zero_grad()


_, unit = timed("one pass forward and back over 8 pairs of chats", one_pass)
_, whole = timed("a behaviour", lambda: bl.concept(model, examples=examples, against=against))
print(f"A behaviour takes {whole / unit:.1f} such passes.")
