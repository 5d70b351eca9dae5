"""A base model's lens, used on a fine-tune on purpose."""

import pytest
import torch
from conftest import random_tokens, reference_kl, tiny_model

import babel_lens as bl

TOKENS = random_tokens()


def tune(model):
    model.blocks[0].mlp.b_in.data += 1
    return model


def test_a_lens_says_what_it_costs_on_a_fine_tune(lens, corpus, tmp_path):
    tuned = tune(tiny_model())
    with pytest.warns(UserWarning, match="loses up to .* nats"):
        moved = lens.on(tuned, TOKENS)
    assert moved.model is tuned and lens.model is not tuned and lens.transfer is None
    for one, prices in [(moved, moved.transfer.tuned), (lens, moved.transfer.base)]:
        expected = reference_kl(one.model, TOKENS, one.substitute(2)).mean().item()
        assert prices[2].mean == pytest.approx(expected, abs=1e-4)
    base, new = (model(TOKENS).log_softmax(-1) for model in (lens.model, tuned))
    drift = torch.nn.functional.kl_div(new, base, log_target=True, reduction="none").sum(-1).mean()
    assert moved.transfer.drift.mean == pytest.approx(drift.item(), abs=1e-4) and drift > 0.1
    assert "nats apart" in str(moved.transfer) and moved.transfer.plot().data
    for store in (moved.save, lambda out: moved.account(corpus, out=out)):
        with pytest.raises(bl.BabelError, match="fine-tune"):
            store(tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("ignore:This lens loses")
def test_a_model_that_was_tuned_in_place_is_not_taken_for_its_base(folder):
    lens = bl.BabelLens.from_pretrained(tiny_model(), folder)
    same = lens.on(tiny_model(), TOKENS).transfer
    assert same.drift.mean == 0 and same.tuned == same.base
    found = lens.on(tune(lens.model)).transfer
    assert found.drift is None and not found.base and len(found.tuned) == len(lens.boundaries)
    with pytest.raises(bl.BabelError, match="no fine-tune"):
        lens.on(tiny_model("llama"))
