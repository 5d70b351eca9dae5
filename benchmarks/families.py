"""Packed pushes and the meter's memory, on random weights in other families' layouts.

Each figure comes from a process of its own. Memory is read from Linux's /proc.
"""

import multiprocessing
import re
import time
from pathlib import Path

import torch
import transformers
from transformer_lens.model_bridge.sources import build_bridge_from_module

import babel_lens as bl
from babel_lens._model import Runner
from babel_lens.meter.pushes import PushContexts, Pushes

SIZE = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 6, "head_dim": 64}
SIZE |= {"num_attention_heads": 8, "num_key_value_heads": 4, "max_position_embeddings": 1024}


def random_model(family, vocabulary):
    config = getattr(transformers, f"{family}Config")(**SIZE, vocab_size=vocabulary)
    source = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    return build_bridge_from_module(source, type(source).__name__, hf_config=source.config).eval()


def seconds(function, *arguments):
    start = time.process_time()
    function(*arguments)
    return time.process_time() - start


def pushes(family):
    runner = Runner(random_model(family, 1000))
    for length in (128, 512):
        bank = PushContexts(runner, torch.randint(1000, (1, length)))
        count = bank.batches(1)[0].stop
        unit = torch.nn.functional.normalize(torch.randn(count, 512), dim=1)
        some = Pushes(unit, torch.randint(1, length, (1, count)), torch.ones(1, count))
        packed, plain = (run(3, some[:3])[-1] for run in (bank.run, bank.run_plain))
        fast = count / min(seconds(bank.run, 3, some) for _ in range(3))
        slow = 1 / min(seconds(bank.run_plain, 3, some[:1]) for _ in range(3))
        error = ((packed - plain).norm(dim=-1) / plain.norm(dim=-1)).max()
        print(
            f"{family}, context {length}: packed {fast / slow:.0f}x a pass each, error {error:.0e}"
        )


def added_megabytes(function):
    def figure(name):
        return int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1000

    Path("/proc/self/clear_refs").write_text("5")  # starts the peak again from here
    before = figure("VmRSS")
    function()
    return figure("VmHWM") - before


def capped_kl():
    model, tokens = random_model("Gemma2", 256_000), torch.randint(256_000, (1, 512))
    added = added_megabytes(lambda: bl.Meter(model, tokens).kl(bl.hooks.noise(model, 3, 1.0)))
    print(f"A first meter and a KL, 512 tokens, capped 256k vocabulary: {added:.0f} MB at the peak")


def further_meter():
    model, text = bl.load_model("gpt2"), "The old captain knew the storm would sink his"
    meters = [bl.Meter(model, text)]
    added = added_megabytes(lambda: meters.append(bl.Meter(model, text)))
    print(f"A further meter on GPT-2: {added:.0f} MB at the peak")


def rounding(name):
    text = "The old captain knew the storm would sink his ship, so he turned back to the harbour."
    exact, half = (bl.load_model(name, dtype=dtype) for dtype in (torch.float32, torch.bfloat16))
    meter, boundary = bl.Meter(exact, text), exact.cfg.n_layers // 2
    length = float(meter.state(boundary).norm(dim=-1).median()) / 3
    print(f"{name}, noise in float32: {meter.kl(bl.hooks.noise(exact, boundary, length))}")
    try:
        print(f"  in bfloat16: {bl.Meter(half, text).kl(bl.hooks.noise(half, boundary, length))}")
    except bl.BabelError as refusal:
        print(f"  {refusal}")


if __name__ == "__main__":
    jobs = [(pushes, "Qwen3"), (pushes, "Gemma2"), (capped_kl,), (further_meter,)]
    names = "gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-70m"
    for job, *arguments in jobs + [(rounding, name) for name in names]:
        process = multiprocessing.get_context("fork").Process(target=job, args=arguments)
        process.start()
        process.join()
