import pytest
import torch
from conftest import D, random_tokens, reference_kl, state_under, tiny_model

import babel_lens as bl
from babel_lens._model import LanguageModel
from babel_lens.steer.channels import steer
from babel_lens.steer.dose import TOKENS, usual_prompts
from babel_lens.steer.side_by_side import side_by_side

TEXT = random_tokens(8, 16)
VECTOR = torch.randn(D, generator=torch.Generator().manual_seed(0))


def push_of(model, hooks):
    return (state_under(model, TEXT, 1, hooks) - state_under(model, TEXT, 1))[0, 1]


def paid(model, prompts, hooks, temperature=0.7):
    """By plain torch, on text that the dose was not set on."""
    settings = {"max_new_tokens": TOKENS, "temperature": temperature, "top_k": 40, "seed": 5}
    rows = bl.generate(model, prompts, hooks, **settings)
    return float(reference_kl(model, rows, hooks)[:, -TOKENS - 1 : -1].mean())


@pytest.mark.parametrize("nats", [0, 0.02, 0.3])
def test_a_dose_on_text_is_what_the_model_itself_pays(lens, nats):
    own, channels = bl.Concept(lens, "mine", 1, VECTOR), ["b1.0", "b2.1"]
    for hooks in (own.hooks(nats, text=TEXT), lens.steer(channels, nats=nats, text=TEXT)):
        assert reference_kl(lens.model, TEXT, hooks).mean() == pytest.approx(nats, rel=0.05)


def test_a_dose_on_strings_counts_no_padding(model):
    texts = ["w1 w2 w3 w4 w5 w6 w7 w8", "w9 w20"]
    hooks = bl.Concept(model, "mine", 1, VECTOR).hooks(0.1, text=texts)
    rows = map(LanguageModel(model).tokens, texts)
    costs = torch.cat([reference_kl(model, row, hooks)[0] for row in rows])
    assert costs.mean() == pytest.approx(0.1, rel=0.05)


def test_a_vectors_length_does_not_matter(model):
    concepts = (bl.Concept(model, "mine", 1, length * VECTOR) for length in (1, 1e-4, 30))
    first, *others = (push_of(model, one.hooks(0.3)) for one in concepts)
    assert all(torch.allclose(first, other, atol=1e-3) for other in others)


def test_the_default_dose_is_paid_on_the_models_own_steered_text(lens):
    prompts = usual_prompts(LanguageModel(lens.model))
    for hooks in (bl.Concept(lens, "mine", 1, VECTOR).hooks(0.3), lens.steer("b1.0", nats=0.3)):
        assert paid(lens.model, prompts, hooks) == pytest.approx(0.3, rel=0.15)


def test_a_known_prompt_is_dosed_on_its_own_continuation_even_if_greedy(lens):
    model, prompt = lens.model, "w10 w11 w12"
    hooks = bl.Concept(lens, "mine", 1, VECTOR).hooks(0.3, prompt=prompt)
    assert paid(model, [prompt] * 16, hooks) == pytest.approx(0.3, rel=0.15)
    shown = side_by_side(lens.codebook, prompt, ["b1.0"], None, TOKENS, 0, 0, nats=0.3)
    hooks = steer(lens.codebook, "b1.0", shown.sigmas, None, None, None, None)
    assert shown.kl == pytest.approx(paid(model, prompt, hooks, temperature=0), rel=1e-3)
    assert shown.kl == pytest.approx(0.3, rel=0.2)
    with pytest.raises(bl.BabelError, match="not both"):
        bl.Concept(lens, "mine", 1, VECTOR).hooks(prompt=prompt, text=prompt)


def test_a_dose_follows_a_change_to_the_model():
    model = tiny_model()
    own, prompts = bl.Concept(model, "mine", 1, VECTOR), usual_prompts(LanguageModel(model))
    stale = own.hooks(0.2)
    model.W_U.data.mul_(2)
    assert paid(model, prompts, stale) > 0.3
    assert paid(model, prompts, own.hooks(0.2)) == pytest.approx(0.2, rel=0.25)
