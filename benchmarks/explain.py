"""The time to explain a prompt of 20 tokens at all boundaries, and to widen a lens."""

import time

import babel_lens as bl

PROMPT = "When Mary and John went to the big store on Friday, {} gave a cold drink to"
lens = bl.BabelLens.from_pretrained(bl.load_model("gpt2"))
prompt, baseline = PROMPT.format("John quickly"), PROMPT.format("Mary quickly")
pairs = bl.Pairs.builtin()["tense"][:16]


def timed(what, function):
    start, used = time.perf_counter(), time.process_time()
    function()
    print(f"{what}: {time.perf_counter() - start:.2f} s ({time.process_time() - used:.2f} CPU-s)")


def with_baseline():
    return str(lens.explain(prompt, " Mary", against=" John", baseline=baseline))


print(lens.model.to_tokens(prompt).shape[1], "tokens")
timed("first call, which prepares the model and the words", with_baseline)
timed("with a baseline", with_baseline)
timed("without a baseline", lambda: str(lens.explain(prompt)))
timed("over 8 pairs, at one boundary", lambda: lens.explain(pairs[:8], boundary=8))
timed("widen, for 16 pairs", lambda: lens.widen(pairs))
