"""Writing from text, transplanting and steering."""

import shutil
from dataclasses import replace

import pytest
import torch
from conftest import RECIPE, left_padded, random_tokens, state_under
from hypothesis import given
from hypothesis import strategies as st

import babel_lens as bl
from babel_lens._model import LanguageModel, Runner
from babel_lens.paper.closure import Transplants
from babel_lens.paper.edit import EditTest

TARGET, SOURCE = random_tokens(2, 9), random_tokens(2, 9, seed=1)
TEXT = """babel-lens gloss 1
lexicon abc
boundary 2 channels 3
row
token 5  # 'word'
  b2.0=+1.5  # a label
  b2.2=-0.5
token 6
"""


def parts(lens, tokens, hooks=(), boundary=2):
    """The channels of a state under hooks, and its dark part."""
    codec, state = (
        lens.codec(boundary),
        LanguageModel(lens.model).centre(state_under(lens.model, tokens, boundary, hooks)),
    )
    z = codec.encode(state)
    return z, state - z @ codec.write.T


@given(st.lists(st.integers(1, 6), min_size=1, max_size=3), st.integers(0, 4), st.integers(0, 99))
def test_text_round_trip(lengths, decimals, seed):
    torch.manual_seed(seed)
    tokens, mask = left_padded([torch.randint(99, (length,)) for length in lengths])
    z = {b: 5 * torch.randn(*tokens.shape, rank) for b, rank in [(0, 2), (11, 9)]}
    text = bl.Gloss(tokens, mask.bool(), z, "abc").to_text(decimals=decimals)
    parsed = bl.Gloss.from_text(text)
    assert torch.equal(parsed.tokens[parsed.mask], tokens[mask.bool()])
    for b in z:
        assert (parsed.z[b][parsed.mask] - z[b][mask.bool()]).abs().max() <= 0.51 * 10**-decimals
    assert parsed.to_text(decimals=decimals) == text


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + TEXT.replace("\n", "\r\n"),
        "\n\n" + TEXT.replace("\n", " \n\n\t"),
        TEXT.replace("=", " = ").replace("token ", "token\u00a0 ").rstrip(),
    ],
)
def test_untidy_text_parses_alike(text, tmp_path):
    (tmp_path / "a gloss.txt").write_bytes(text.encode())
    for gloss in (bl.Gloss.from_text(text), bl.Gloss.load(tmp_path / "a gloss.txt")):
        assert gloss.z[2].tolist() == [[[1.5, 0, -0.5], [0, 0, 0]]]
        assert gloss.tokens.tolist() == [[5, 6]]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("gloss 1", "gloss 2", "Line 1.*Upgrade"),
        ("babel-lens", "hello", "Line 1.*starts with"),
        ("channels 3", "channels 999999999", "Line 3"),
        ("row\n", "", "Line 4"),
        ("token 5", "token five", "Line 5.*whole number"),
        ("+1.5", "1,5", "Line 6.*'1,5'"),
        ("+1.5", "nan", "Line 6"),
        ("+1.5", "", "Line 6"),
        ("b2.2", "b2.3", r"Line 7.*'b2\.3'"),
        ("b2.2", "b2.0", "Line 7.*already"),
        ("b2.2=", "b2.2 ", "Line 7"),
        ("lexicon abc", "", "needs its lexicon"),
    ],
)
def test_a_wrong_line_is_named(old, new, message):
    with pytest.raises(bl.BabelError, match=message):
        bl.Gloss.from_text(TEXT.replace(old, new))


def test_writing_uses_the_text_alone(lens):
    hooks = lens.write(bl.Gloss.from_text(lens.read(SOURCE, 2).to_text(decimals=5)))
    expected = parts(lens, SOURCE, lens.substitute(2, full=False))
    for tokens in (SOURCE, TARGET):
        assert all(
            torch.allclose(a, b, atol=1e-3)
            for a, b in zip(parts(lens, tokens, hooks), expected, strict=True)
        )


def test_the_model_obeys_an_edited_text(lens):
    text = lens.read(TARGET[0], 2).to_text(strongest=0) + "b2.1=7\n"
    z, _ = parts(lens, TARGET[:1], lens.write(bl.Gloss.from_text(text)))
    assert z[0, -1, 1] == pytest.approx(7, abs=1e-3) and z.abs().sum() == pytest.approx(7, abs=0.01)
    with pytest.raises(bl.BabelError, match="another lexicon"):
        lens.write(bl.Gloss.from_text(TEXT))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"sigmas": [3, -1]}, lambda z: z + torch.tensor([3, -1])),
        ({"to": 2}, lambda z: z * 0 + 2),
        ({"scale": -2}, lambda z: -2 * z),
    ],
)
def test_steering_moves_its_channels_and_nothing_else(lens, options, expected):
    z, dark = parts(lens, TARGET)
    labels = [entry.label for entry in lens.lexicon]  # one that two channels share is refused
    one, other, *_ = (e for e in lens.lexicon if e.boundary == 2 and labels.count(e.label) == 1)
    steered, steered_dark = parts(lens, TARGET, lens.steer([one.label, other.id], **options))
    moved = [one.index, other.index]
    z[:, 1:, moved] = expected(z[:, 1:, moved])
    assert torch.allclose(steered, z, atol=1e-3) and torch.allclose(steered_dark, dark, atol=1e-4)


def test_a_transplant_has_the_sources_channels_and_the_targets_dark_part(lens):
    (theirs, _), (ours, dark) = parts(lens, SOURCE), parts(lens, TARGET)
    z, left = parts(lens, TARGET, lens.transplant(SOURCE, 2, token_term=False, full=False))
    assert torch.allclose(z, theirs, atol=1e-3) and torch.allclose(left, dark, atol=1e-4)

    z, left = parts(lens, TARGET, lens.transplant(SOURCE, 2, full=False))
    source_guess, target_guess = (
        parts(lens, tokens, lens.substitute(2, full=False))[1] for tokens in (SOURCE, TARGET)
    )
    assert torch.allclose(z, theirs, atol=1e-3)
    assert torch.allclose(left - source_guess, dark - target_guess, atol=1e-4)

    z, _ = parts(
        lens, TARGET, lens.transplant(SOURCE, 2, channels="b2.1", positions=-1, full=False)
    )
    ours[:, -1, 1] = theirs[:, -1, 1]
    assert torch.allclose(z, ours, atol=1e-3)


@pytest.mark.parametrize(
    ("align", "length", "partners"),
    [
        ("start", 3, [0, 1, 2, None, None]),
        ("start", 9, [0, 1, 2, 3, 4]),
        ("end", 3, [None, None, None, 1, 2]),
        ("end", 9, [None, 5, 6, 7, 8]),
    ],
)
def test_contexts_of_different_lengths(lens, align, length, partners):
    source, target = SOURCE[:1, :length], TARGET[:, :5]
    theirs, ours = parts(lens, source)[0], parts(lens, target)[0]
    padded, mask = left_padded([source[0], torch.ones(12, dtype=torch.long)])
    z, _ = parts(
        lens, target, lens.transplant(padded[:1], 2, align=align, source_mask=mask[:1], full=False)
    )
    for position, partner in enumerate(partners):
        assert torch.allclose(
            z[:, position], ours[:, position] if partner is None else theirs[:, partner], atol=1e-3
        )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda lens: lens.steer("b1.0"), "exactly one"),
        (lambda lens: lens.steer("b1.0", 1, to=2), "exactly one"),
        (lambda lens: lens.steer("b1.0", [1, 2]), "one for each"),
        (lambda lens: lens.steer("b1.0", float("nan")), "finite"),
        (lambda lens: lens.steer(["b1.0", "b1.0"], 1), "only once"),
        (lambda lens: lens.steer(3, 1), "channel's id"),
        (lambda lens: lens.steer("ship", 1), "no channel 'ship'"),
        (lambda lens: lens.transplant(SOURCE, 2, channels="b1.0", full=False), "boundary 2"),
        (
            lambda lens: lens.transplant(random_tokens(3), 2, align="end", full=False),
            "made for 3 rows",
        ),
    ],
)
def test_mistakes_are_explained(lens, make, message):
    with pytest.raises(bl.BabelError, match=message):
        lens.model.run_with_hooks(TARGET, fwd_hooks=make(lens))


def test_closure_runs_from_nothing_to_the_whole_state(lens):
    tokens = random_tokens(6, 16)
    pairs = Transplants(Runner(lens.model), tokens)
    assert pairs.closure([]).pooled.mean == pytest.approx(0, abs=1e-4)
    assert pairs.move(1, pairs.state(1)).pooled.mean == pytest.approx(1, abs=1e-4)
    hooks = lens.transplant(tokens.roll(1, 0), 1, full=False)
    patched, source = (
        lens.model.run_with_hooks(tokens, fwd_hooks=hooks).log_softmax(-1),
        lens.model(tokens.roll(1, 0)).log_softmax(-1),
    )
    left = (patched.exp() * (patched - source)).sum(-1).mean().item()
    assert pairs.move(1, pairs.reconstruction(1, lens.codec(1))).left == pytest.approx(
        left, abs=1e-4
    )


def test_channels_steer_their_own_tokens_and_not_the_reverse(lens):
    test = EditTest(lens.codec, Runner(lens.model), random_tokens(4, 24), seed=0)
    entries = list(lens.lexicon.filter(boundary=1))[:6]
    assert sum(test.test(entry, [], 39).steers for entry in entries) >= 5
    ids = entries[0].token_ids
    reverse = replace(
        entries[0], token_ids=ids | {"promotes": ids["suppresses"], "suppresses": ids["promotes"]}
    )
    assert not test.test(reverse, [], 39).steers
    unrelated = [
        replace(
            entry,
            token_ids=ids | {"promotes": list(range(2, 12)), "suppresses": list(range(12, 22))},
        )
        for entry in entries
    ]
    assert sum(test.test(entry, [], 39).steers for entry in unrelated) <= 1
    last = test.test(lens.lexicon["b3.0"], [], 39)
    assert last.steers and not last.beyond_echo and last.echo == pytest.approx(last.response)

    assert test.sample(lens.lexicon["b3.0"]).p < 0.05
    ids = lens.lexicon["b3.0"].token_ids
    assert (
        test.sample(
            replace(lens.lexicon["b3.0"], token_ids=ids | {"promotes": ids["suppresses"], "on": []})
        ).p
        > 0.5
    )


def test_the_three_tiers(lens, corpus, folder, tmp_path):
    out = shutil.copytree(folder, tmp_path / "out")
    result = lens.speak(corpus, RECIPE, out=out)
    assert (
        result == bl.SpeakTest.load(out / "speak-own.json") == lens.speak(corpus, RECIPE, out=out)
    )
    cells = bl.Account.load(out / "account-own.json").cells
    assert [c.kl.mean for c in result.text] == pytest.approx([c.kl.mean for c in cells], abs=1e-3)
    assert result.abridgements[2].kl.mean > result.abridgements[0].kl.mean
    for cell in result.transplants:
        assert cell.codec.pooled.mean > 0.5 + max(
            cell.noise.pooled.mean, cell.unrelated.pooled.mean
        )
    assert "1 reconstruct  PASS" in str(result)
    failing = replace(result, text=[replace(cell, floor=0.0) for cell in result.text], edits=[])
    assert "1 reconstruct  FAIL" in str(failing) and not failing.summary()["edit"]

    def passes(codec, noise):
        cell = next(cell for cell in result.transplants if cell.boundary == result.boundary)
        arms = [replace(cell.codec, paper=bl.Estimate(share)) for share in (codec, noise)]
        changed = replace(result, transplants=[replace(cell, codec=arms[0], noise=arms[1])])
        return changed.summary()["transplant"]

    assert [passes(0.95, 0.7), passes(0.95, 0.85), passes(0.85, 0)] == [True, False, False]
