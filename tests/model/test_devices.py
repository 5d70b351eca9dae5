"""Every job and instrument, on devices that only pretend to be GPUs."""

import json
from functools import partial

import pytest
import torch
from conftest import BRIDGE, PAPER_RECIPE, D, random_tokens, tiny_model, tiny_sae
from fake_gpu import FakeGpus, place, split_off
from model.test_models import QUICK

import babel_lens as bl
from babel_lens import extensions, instruments
from babel_lens._maths import kernels

pytestmark = pytest.mark.skipif(not BRIDGE, reason="our own code is the same on either host")

GPU, OTHER = "mps:0", "mps:1"
FIT, TEST = random_tokens(8, 16, 1), random_tokens(4, 16)
RECIPE = QUICK | {
    "splits": {"block": 16, "validation": 2, "holdout": 3},
    "floors": {"anchor": 0.1, "tolerance": 0.4},
    "refine": {"steps": 1, "tokens": 64},
    "naming": QUICK["naming"] | {"q": 0.9},
    "speak": {"channels": 1, "nulls": 19, "sampled_channels": 1},
}


def on_gpu(family):
    model = place(tiny_model(family), GPU)
    model.cfg.device = GPU
    return model


@pytest.mark.parametrize(
    "slip",
    [
        lambda x: x + torch.ones(2),
        lambda x: x + x.to(OTHER),
        lambda x: torch.ones(2)[x.long()],
        lambda x: x.double(),
        lambda x: x.numpy(),
        lambda x: torch.linalg.qr(x[None]),
    ],
)
def test_the_pretended_gpu_catches_a_slip(slip):
    with FakeGpus():
        x = torch.ones(2).to(GPU)
        assert (x[torch.tensor([0])] * torch.tensor(2.0)).cpu().double().numpy() == 2
        with pytest.raises(AssertionError, match="mps"):
            slip(x)


def test_every_job_and_instrument_keeps_to_its_device(corpus, tmp_path):
    model, sae = on_gpu("GPT-2"), place(tiny_sae(), GPU)
    with FakeGpus():
        lens = bl.BabelLens.fit(model, corpus, RECIPE, out=tmp_path)
        lens.name(corpus, out=tmp_path)
        assert lens.speak(corpus).summary()["closure"] > 0.5
        assert bl.compare(lens, sae, corpus, RECIPE, sample=3).dark
        paper = bl.BabelLens.fit(
            model, corpus, RECIPE | {"paper": PAPER_RECIPE["paper"] | {"rung_tokens": 512}}
        )
        paper.account(corpus)
        fit, test, push = FIT.to(GPU), TEST.to(GPU), lens.codec(1).write[:, 0]
        assert push.device == torch.device(GPU)
        labels = torch.arange(8, device=GPU) % 2 == 0
        families = [
            extensions.Examples(t, t > 0, labels, torch.arange(8, device=GPU))
            for t in (fit, fit + 1 - 2 * (fit > 50))
        ]
        tests = [
            extensions.Probe("even", *families),
            extensions.MeanOffset(fit, test, nulls=1),
            extensions.VocabularyAlignment([4, 5], test, copies=1),
        ]
        results = [
            extensions.run(lens, tests, 1),
            instruments.battery(model, 1, torch.randn(2, D), test, nulls=2),
            instruments.dark_ladder(lens, 1, fit, test),
            instruments.door(model, "front", fit, test, ranks=[4], steps=1, search=False),
            instruments.listeners(lens, 1, push, test, nulls=2),
            instruments.narrate(lens, test[:1], 1, fit, steps=2, ahead=1),
            instruments.off_span(lens, 1, push, test, nulls=1),
            instruments.seam(lens, 1, fit, test),
            instruments.students(paper, 2, fit, test, steps=1),
            lens.read("w1 ship"),
        ]
        figures = [result.to_dict() for result in results]
        assert lens.lexicon[0].plot(lens, test).data
        found = [entry.id for entry in lens.lexicon.search("w10")]
    json.dumps(figures, allow_nan=False)  # no tensor is left on the device, and all are finite
    on_cpu = bl.BabelLens.from_pretrained(tiny_model(), tmp_path)
    assert found and found == [entry.id for entry in on_cpu.lexicon.search("w10")]
    assert torch.allclose(results[-1].z[2], on_cpu.read("w1 ship").z[2], atol=1e-3)


def test_tracing_gives_the_cpus_results():
    def results(model):
        circuit = bl.trace(model, "w1 w2 w3", "w4", against="w5", baseline="w1 w6 w3")
        return [node.effect.mean for node in circuit.top(3)]

    model = on_gpu("GPT-2")
    with FakeGpus():
        found = results(model)
    assert found == pytest.approx(results(tiny_model()), rel=0.05)


def test_a_model_split_over_two_gpus_gives_the_figures_of_one(corpus):
    def figures(model):
        lens = bl.BabelLens.fit(model, corpus, RECIPE)
        lens.name(corpus)
        mask = torch.ones_like(TEST).index_fill(1, torch.tensor([3]), 0)
        hooks = (
            lens.substitute(3, full=False)
            + lens.steer("b2.0", to=3)
            + lens.transplant(TEST[:1], 2, full=False)
        )
        hooks += lens.write(lens.read(TEST, 3, mask=mask)) + bl.hooks.noise(model, 3, 1.0)
        hooks += bl.hooks.keep(model, 3, torch.eye(D)[:20]) + bl.sae_hooks(
            model, tiny_sae(hook_name="blocks.2.hook_resid_pre")
        )
        head = [("ln_final.hook_normalized", lambda x, hook: x / 2)]
        meters = [bl.Meter(model, TEST, mask=mask, fast=fast) for fast in (True, False)]
        return [meter.kl(some).mean for meter in meters for some in (hooks, head)]

    model = on_gpu("Gemma 2")
    split_off([model.blocks[2], model.ln_final, model.unembed], OTHER)
    with FakeGpus():
        found = figures(model)
    assert found == pytest.approx(figures(tiny_model("Gemma 2")), rel=0.02)


def test_a_private_torch_call_that_has_gone_leaves_the_plain_way(monkeypatch):
    monkeypatch.delattr(torch.cpu, "_is_avx512_bf16_supported", raising=False)
    assert kernels.rough_dtype(torch.device("cpu")) == torch.float32


def test_emulated_bfloat16_is_not_taken_for_fast(monkeypatch):
    for capability, dtype in [((7, 0), torch.float32), ((8, 0), torch.bfloat16)]:
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _, found=capability: found)
        assert kernels.rough_dtype(torch.device("cuda")) == dtype


def test_tf32_is_off_while_the_meter_measures_and_comes_back(model, request):
    matmul, seen = torch.backends.cuda.matmul, []
    name, on = (
        ("fp32_precision", "tf32") if hasattr(matmul, "fp32_precision") else ("allow_tf32", True)
    )
    request.addfinalizer(partial(setattr, matmul, name, getattr(matmul, name)))
    setattr(matmul, name, on)
    look = [("blocks.1.hook_resid_pre", lambda x, hook: seen.append(getattr(matmul, name)))]
    bl.Meter(model, TEST).kl(look)
    assert seen in (["ieee"], [False]) and getattr(matmul, name) == on
