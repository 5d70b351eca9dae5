"""The meter against `run_with_hooks` with full logits, at every boundary of GPT-2."""

import time

import torch

import babel_lens as bl
from babel_lens._maths.kernels import linear
from babel_lens._model import Runner

torch.set_grad_enabled(False)
model = bl.load_model("gpt2")
lens = bl.BabelLens.from_pretrained(model)
tokens = torch.randint(50256, (4, 512), generator=torch.Generator().manual_seed(0))
meter, clean = bl.Meter(model, tokens), model(tokens).log_softmax(-1)
probabilities = clean.exp()


def timed(function, *arguments):
    start = time.perf_counter()
    return function(*arguments), time.perf_counter() - start


def plain(hooks):
    edited = model.run_with_hooks(tokens, fwd_hooks=hooks).log_softmax(-1)
    return (probabilities * (clean - edited)).sum(-1).mean().item()


def matmul_rate(product):
    x, weight = torch.randn(1024, 768), torch.randn(3072, 768)
    return 2 * x.numel() * len(weight) / min(timed(product, x, weight)[1] for _ in range(50))


def operations(boundary):
    """Of the later blocks, with causal attention, and the unembedding."""
    d, vocab = model.cfg.d_model, model.cfg.d_vocab
    block = 24 * d * d + 2 * d * tokens.shape[1]
    return tokens.numel() * ((model.cfg.n_layers - boundary) * block + 2 * d * vocab)


def sweep(path):
    path(lens.substitute(6, full=False))  # warm up
    return [timed(path, lens.substitute(b, full=False)) for b in lens.boundaries]


slow_total = fast_total = 0.0
for b, (expected, slow), (price, fast) in zip(
    lens.boundaries, sweep(plain), sweep(meter.kl), strict=True
):
    slow_total, fast_total = slow_total + slow, fast_total + fast
    print(
        f"b{b:<2} plain {slow:.2f} s  meter {fast:.2f} s  {slow / fast:.1f}x  "
        f"KL differs by {price.mean - expected:+.0e}"
    )
reached = sum(map(operations, lens.boundaries)) / fast_total
print(f"all boundaries: {slow_total / fast_total:.2f}x, at {reached / 1e9:.0f} GFLOP/s")
check = min(timed(Runner, model)[1] for _ in range(5))
share = check * len(lens.boundaries) / fast_total
print(f"checking for a changed model: {check:.2f} s a price, or {share:.0%} of the meter")
for name, product in [("ours", linear), ("PyTorch's default", torch.nn.functional.linear)]:
    rate = matmul_rate(product)
    print(f"float32 matmul, {name}: {rate / 1e9:.0f} GFLOP/s; the meter: {reached / rate:.0%}")
