"""The decoder and capacity studies, their forecasts, and the model that they run on."""

import random
import shutil
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from conftest import BRIDGE

from test_studies import STUDIES, study  # isort: skip

import babel_lens as bl
from babel_lens.extensions import Examples, Probe
from babel_lens.extensions.probes import rotated

if not BRIDGE:
    pytest.skip("these studies need the bridge of TransformerLens 4", allow_module_level=True)

import capacity
import decoder
import stand_in
import toy_languages as toy
from autoencoder import Autoencoder
from forecasts import Recipe
from sentences import FAMILIES

ENGLISH, COUNTS = "eng_Latn", [1, 2, 3, 4, 6, 8]
TEXTS = ["Yesterday Mary helped John at work.", "It was Ian who greeted Ruth. It was Ben."]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A folder with a stand-in of a few steps, where the shipped recipes look for it."""
    root = tmp_path_factory.mktemp("studies")
    stand_in.main(root / "build/stand-in", steps=30)
    return root


@pytest.fixture(scope="module")
def tiny(built):
    return Autoencoder(*(str(built / "build/stand-in" / half) for half in ("encoder", "decoder")))


def run_recipe(module, changes, root, monkeypatch):
    """A shipped recipe, made smaller, and saved with a byte-order mark and CRLF."""
    name = module.__name__
    text = (STUDIES / f"{name}.toml").read_text()
    for old, new in changes.items():
        assert old in text
        text = text.replace(old, new)
    (root / f"{name}.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    monkeypatch.chdir(root)
    module.main(root / f"{name}.toml", root / "out")
    return study.read(root / f"out/{name}.json")["results"], (root / f"out/{name}.md").read_text()


def test_the_toy_languages_are_tokenized_whole_at_three_rates(tiny):
    rates = []
    for language in toy.LANGUAGES:
        texts = [row.say(language) for row in toy.propositions("test")[:300]]
        assert tiny.tokenizer.batch_decode(tiny.pieces(texts)) == texts
        rates.append(sum(map(len, tiny.pieces(texts))) / len(" ".join(texts).split()))
    assert rates[0] + 0.3 < rates[1] < rates[2] - 0.3


def test_no_scored_pair_of_names_is_trained_on():
    train, validation, test = (set(toy.name_pairs(s)) for s in ("train", "validation", "test"))
    assert not (train & validation or train & test or validation & test)
    assert all({pair, pair[::-1]} < test for family in FAMILIES for pair in family.pairs())


def test_the_vector_is_the_mean_state_whatever_the_padding(tiny, built):
    tokens = tiny.tokenizer(f"{ENGLISH}{TEXTS[0]}</s>", return_tensors="pt").input_ids
    alone = tiny.encoder(tokens).last_hidden_state.mean(1)
    assert torch.allclose(tiny.encode(TEXTS, ENGLISH)[:1], alone, atol=1e-5)
    narrow = Autoencoder(
        *(str(built / "build/stand-in" / h) for h in ("narrow-encoder", "decoder"))
    )
    assert narrow.encode(TEXTS, ENGLISH).any(0).sum() == stand_in.NARROW
    with pytest.raises(bl.BabelError, match="no language 'English'"):
        tiny.encode(TEXTS, "English")
    with pytest.raises(bl.BabelError, match="boundaries are 0 to 3, not 4"):
        tiny.site(4)
    with pytest.raises(bl.BabelError, match="must each be a model's folder"):
        Autoencoder(str(built / "build/stand-in/encoder"), str(built / "absent"))


def test_hooks_see_what_the_unwrapped_decoder_computes(tiny, built):
    plain = transformers.M2M100ForConditionalGeneration.from_pretrained(
        built / "build/stand-in/decoder", attn_implementation="eager"
    )
    vectors, tokens = tiny.encode(TEXTS, ENGLISH), tiny.tokens(TEXTS, ENGLISH)
    wanted = {"output_hidden_states": True, "output_attentions": True}
    theirs = plain(encoder_outputs=(vectors[:, None],), decoder_input_ids=tokens, **wanted)
    names = [*map(tiny.site, range(4)), "decoder_blocks.1.self_attn.hook_pattern"]
    ours = tiny.record(vectors, tokens, names)
    expected = *theirs.decoder_hidden_states, theirs.decoder_attentions[1]
    assert all(torch.allclose(ours[n], x, atol=1e-5) for n, x in zip(names, expected, strict=True))
    written = tiny.generate(vectors, ENGLISH, 6)
    logits = plain(encoder_outputs=(vectors[:, None],), decoder_input_ids=written).logits
    assert torch.equal(logits.argmax(-1)[:, 1:-1], written[:, 2:])
    with tiny.bridge.hooks(fwd_hooks=[(tiny.site(3), lambda x, hook: -x)]):
        assert not torch.equal(tiny.generate(vectors, ENGLISH, 6), written)


def test_nllbs_tokenizer_gets_its_own_layout_and_names_of_several_tokens(built, tmp_path):
    """SONAR's tokenizer is of this class. Here it spells every word letter by letter."""
    letters = sorted(set("▁".join(s.text for s in FAMILIES[0].sentences())))
    vocab = {token: n for n, token in enumerate(["<s>", "<pad>", "</s>", "<unk>", *letters])}
    nllb = transformers.NllbTokenizer(vocab, extra_special_tokens=[ENGLISH, "deu_Latn"])
    shutil.copytree(built / "build/stand-in/encoder", tmp_path, dirs_exist_ok=True)
    nllb.save_pretrained(tmp_path)
    model = Autoencoder(str(tmp_path), str(built / "build/stand-in/decoder"))
    nllb.src_lang = "deu_Latn"
    assert model.tokens(TEXTS[:1], "deu_Latn")[0].tolist() == [2, *nllb(TEXTS[0]).input_ids]
    recipe = SimpleNamespace(boundaries=[0], seed=0)
    reading = decoder.Reading(model, [(s, s.text) for s in FAMILIES[0].sentences()[:4]], recipe)
    spelt = {k: nllb.decode(reading.tokens[2][span[2]]) for k, span in reading.spans.items()}
    assert list(spelt.values())[1:] == ["John", "Mary", "Mary", FAMILIES[0].sentences()[2].text]
    first, second = (reading.spans[name].float() for name in ("first name", "second name"))
    for target, expected in [(first, 1), (second, 0)]:  # all of every head's attention goes there
        planted = (target / target.sum(1, keepdim=True))[:, None, None]
        reading.patterns[0] = planted.expand_as(reading.patterns[0])
        found = decoder.attention([reading, reading], 0)
        assert found["by head"] == pytest.approx([expected] * 4) and found["to the prefix"] == 0


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("Yesterday, Mary helped John.", True),
        ("John was helped by Mary, by the way.", True),
        ("John helped Mary.", False),
        ("Mary was helped by John.", False),
        ("Maryam helped John.", False),
    ],
)
def test_roles_are_kept_through_a_change_of_voice(text, kept):
    assert decoder.keeps_roles(FAMILIES[0].sentences()[1], text) == kept


def test_the_decoder_study_runs_and_withholds_free_decodes_without_names(built, monkeypatch):
    smaller = {"[0, 1, 2, 3]": '[1]\nfamilies = 2\nspans = ["her name"]'}
    results, tables = run_recipe(decoder, smaller, built, monkeypatch)
    probes = {name: found["1"] for name, found in results["teacher-forced"]["probes"].items()}
    assert probes["order from her name"]["ceiling"] > 0.9  # her position gives it away
    shuffled = probes["shuffled from her name"]
    assert (
        abs(shuffled["auc"] - 0.5) < 0.1 and shuffled["detectable"] and shuffled["detectable angle"]
    )
    assert results["free-running"] is None and "withheld" in tables
    assert [row["outcome"] for row in results["forecasts"]["outcomes"]][:2] == [False, None]


def test_probes_find_a_code_planted_in_the_decoders_states_and_not_its_shuffle(tiny):
    recipe = SimpleNamespace(boundaries=[2], seed=0)
    said = [[(s, s.text) for s in family.sentences()] for family in FAMILIES[:2]]
    readings = [decoder.Reading(tiny, each, recipe) for each in said]
    assert decoder.probed(readings, "role", "the sentence", 2, 0)["auc"] < 0.7
    for reading in readings:
        reading.states[2][reading.labels["role"], :, :8] += 1
    planted, shuffled = (
        decoder.probed(readings, label, "the sentence", 2, 0) for label in ("role", "shuffled")
    )
    assert planted["auc"] > 0.95 and planted["above_chance"] == 2
    assert abs(shuffled["auc"] - 0.5) < 0.1


def test_free_decodes_are_probed_for_their_sources_labels(tiny, monkeypatch):
    """A decoder that swaps the names loses every role, and shows order the wrong way round."""

    def swapped(family):
        return [family.sentences()[n ^ 1].text for n in range(159)] + ["at work."]

    decodes = map(swapped, FAMILIES)
    monkeypatch.setattr(tiny, "decode", lambda *given, limit: next(decodes))
    monkeypatch.setattr(decoder, "measure", lambda model, said, recipe: said)
    recipe = SimpleNamespace(families=2, boundaries=[0], seed=0)
    found = decoder.study(tiny, recipe)
    assert found["free decodes"] == {"word for word": 0, "both names": 159 / 160, "roles kept": 0}
    reading = decoder.Reading(tiny, found["free-running"][0], recipe)
    leads = (reading.spans["her name"] == reading.spans["first name"]).all(1)
    assert torch.equal(leads, ~reading.labels["order"])


def probe_on(states, rotation=True):
    labels, clusters = torch.arange(200) % 2 == 0, torch.arange(200) // 10
    families = [
        Examples(torch.full((200, 1), n), torch.ones(200, 1), labels, clusters) for n in (0, 1)
    ]
    stream = SimpleNamespace(boundary=0, seed=0, states=lambda tokens, mask: states[tokens[0, 0]])
    (found,) = Probe("even", *families, rotation=rotation)(stream)
    return found


def test_a_rotation_keeps_lengths_and_turns_by_its_angle():
    rng = np.random.default_rng(0)
    rows, axes = rng.standard_normal((3, 8)), np.linalg.qr(rng.standard_normal((8, 8)))[0]
    angles = np.array([0, 0.3, 2])
    turned = rotated(rows, axes[:, :4] + 1j * axes[:, 4:], angles)
    assert np.allclose((turned**2).sum(1), (rows**2).sum(1))
    assert np.allclose((turned * rows).sum(1), np.cos(angles) * (rows**2).sum(1))


def test_a_planted_rotation_is_found_only_where_states_share_a_mean():
    noise = torch.randn(2, 200, 1, 33, generator=torch.Generator().manual_seed(0))
    centred, near, far = (probe_on(noise + mean) for mean in (0, 1, 10))
    assert far.notes["detectable angle"] < near.notes["detectable angle"] <= 0.4
    assert centred.notes["detectable angle"] == "none" != centred.notes["detectable"]
    assert centred.value.low < 0.5 < centred.value.high
    without = probe_on(noise, rotation=False)
    assert (without.value, without.null) == (centred.value, centred.null)
    assert list(without.notes) == ["ceiling", "detectable"]


@pytest.mark.parametrize(
    ("curve", "expected"),
    [
        ([89.7, 74.7, 56.4, 44.9, 32.7, 25.7], 2.14),
        ([70.2, 59.3, 47.4, 37.2, 28.8, 22.3], 2.23),
        ([59.8, 44.8, 36.7, 27.7, 20.8, 17.7], 1.74),
        ([34.5, 25.8, 19.7, 15.4, 10.6, 7.6], 1.73),
        ([36.1, 26.3, 18.9, 14.3, 10.1, 7.9], 1.67),
        ([58.4, 49.4, 42.0, 33.7, 25.4, 19.8], 2.32),
        ([90, 89, 88, 87, 86, 85], np.inf),
    ],
)
def test_the_notes_table_gives_the_notes_knees(curve, expected):
    assert capacity.knee(COUNTS, curve) == pytest.approx(expected, abs=0.01)


def test_normalising_forgives_punctuation_and_nothing_else():
    reference, decodes = "はい、そう。本当？", ["はい,そう.本当?", "いえ、そう。本当？"]  # noqa: RUF001
    plain = capacity.chrf(decodes, [reference] * 2)
    fair = capacity.chrf([*map(capacity.normalised, decodes)], [capacity.normalised(reference)] * 2)
    assert plain[0] < 50 and fair[0] == 100 and fair[1] == plain[1] < 100


class Shelf:
    """Holds an item's first few rows exactly, and the language as a constant offset."""

    hash = "shelf"

    def __init__(self, slots, obeys_token=True, aligned=True, gain=1):
        rng, self.slots, self.obeys_token = random.Random(0), slots, obeys_token
        letters = {"one": "abcdefghijklm", "two": "nopqrstuvwxyz"}
        self.rows = {
            k: ["".join(rng.choices(v, k=20)) for _ in range(64)] for k, v in letters.items()
        }
        self.shift, self.gain = {"one": 0, "two": int(not aligned)}, {"one": 1, "two": gain}

    def pieces(self, texts):
        return [text.split() * 2 for text in texts]

    def encode(self, texts, language):
        vectors = torch.zeros(len(texts), 8, 65)
        vectors[:, 0, 64] = 0.5 if language == "two" else -0.5
        for vector, text in zip(vectors, texts, strict=True):
            for slot, row in enumerate(text.split()[: self.slots]):
                vector[slot, self.rows[language].index(row) ^ self.shift[language]] = 1
        return vectors.flatten(1) * self.gain[language]

    def decode(self, vectors, language, limit):
        texts = []
        for slots in vectors.view(-1, 8, 65):
            spoken = language if self.obeys_token else ["one", "two"][slots[0, 64] > 0]
            held = (slots[:, :64] > 0.5).nonzero()[:, 1]
            texts.append(" ".join(self.rows[spoken][n] for n in held))
        return texts

    def trial(self, **settings):
        recipe = SimpleNamespace(**{"counts": COUNTS, "items": 4, "max_tokens": 99} | settings)
        return capacity.Trial(self, self.rows, recipe).run()


def test_the_knee_lies_just_past_what_a_vector_holds():
    for slots in (1, 3):
        found = Shelf(slots).trial()
        knees = found["languages"]["two"]["knee"]
        assert found["passed"] and slots < knees["rows"]["low"] <= knees["rows"]["high"] < slots + 1
        assert knees["tokens"]["mean"] == 2 * knees["rows"]["mean"]
        assert f"| two | {knees['rows']['mean']:.2f} [" in capacity.tables("shelf", found)
    assert "beyond [beyond, beyond]" in capacity.tables("shelf", Shelf(7).trial())


def test_offsets_translate_only_where_the_decoder_listens_to_them():
    names = "wrong token", "centred", "centred, own token", "added offset"
    for obeys_token, in_pivot in [(True, [100, 100, 0, 100]), (False, [0, 100, 100, 0])]:
        curves = Shelf(2, obeys_token).trial()["languages"]["two"]["chrf"]
        assert [curves[f"{name}, against pivot"]["1"] for name in names] == in_pivot
        assert [100 - curves[f"{name}, against own"]["1"] for name in names] == in_pivot


@pytest.mark.parametrize(
    ("gate", "shelf", "settings"),
    [
        ("retrieval", Shelf(2, aligned=False), {}),
        ("drop", Shelf(8), {}),
        ("ratio of norms", Shelf(2, gain=6), {}),
        ("share left out", Shelf(2), {"max_tokens": 15}),
    ],
)
def test_one_failed_gate_withholds_the_knees(gate, shelf, settings):
    found = shelf.trial(**settings)
    assert [name for name, each in found["gates"].items() if not each["passed"]] == [gate]
    assert not found["passed"] and not found["languages"]
    assert list(found["left_out"].values()) == [0] * 5 + [4 * bool(settings)]


def test_the_capacity_study_runs_and_fails_models_that_have_not_learnt(built, monkeypatch):
    smaller = {
        "items = 64": "items = 8",
        "[1, 2, 3, 4, 6, 8]": "[1, 2]",
        "\nnarrow =": "\n# narrow =",
    }
    results, tables = run_recipe(capacity, smaller, built, monkeypatch)
    for model, gate in product(results["models"].values(), ("retrieval", "chrF of one row")):
        assert not model["gates"][gate]["passed"] and not model["languages"]
    assert results["forecasts"]["brier"] is None and "withheld" in tables


def test_rows_read_the_same_however_they_were_saved(tmp_path):
    one, two = tmp_path / "eng_Latn.devtest", tmp_path / "deu_Latn.devtest"
    one.write_bytes("a\u2028b\nc".encode())
    two.write_bytes("\ufeffä\r\nc\r\n\r\n".encode())
    assert capacity.read_rows([one, two]) == {ENGLISH: ["a\u2028b", "c"], "deu_Latn": ["ä", "c"]}
    for data, message in [
        (b"a\nb\nc\n", r"deu_Latn.devtest has 3 rows and .*eng_Latn.devtest has 2"),
        (b"\nb", r"Line 1 of .*deu_Latn.devtest is empty"),
        ("a\nb".encode("utf-16"), "deu_Latn.devtest is not UTF-8"),
    ]:
        two.write_bytes(data)
        with pytest.raises(bl.BabelError, match=message):
            capacity.read_rows([one, two])
    with pytest.raises(bl.BabelError, match="needs 72 rows, not 64"):
        Shelf(1).trial(items=8)


@pytest.mark.parametrize(
    ("probabilities", "outcomes", "brier"),
    [
        ([0.90, 0.30, 0.15, 0.20], [1, 0, 0, 0], 0.041),
        ([0.85, 0.55, 0.80, 0.55, 0.55], [1, 0, 1, 1, 1], 0.154),
    ],
)
def test_the_notes_forecasts_give_the_notes_brier_scores(probabilities, outcomes, brier):
    forecasts = [
        {"claim": "", "probability": p, "figure": ["found", str(n)], "above": 0.5}
        for n, p in enumerate([*probabilities, 1])  # the last has no figure, and is not scored
    ]
    found = {str(n): outcome for n, outcome in enumerate(outcomes)}
    scored = Recipe(forecasts=forecasts).scored({"found": found})
    assert [row["outcome"] for row in scored["outcomes"]] == [*outcomes, None]
    assert scored["brier"] == pytest.approx(brier, abs=0.0005)


def test_a_recipes_hash_follows_its_forecasts_and_not_its_line_endings(tmp_path):
    text, path = (STUDIES / "decoder.toml").read_text(), tmp_path / "mine.toml"

    def hashed(text, **saved):
        path.write_text(text, **saved)
        return decoder.DecoderRecipe.load(path).stamp()["recipe_hash"]

    assert hashed(text) == hashed(text, encoding="utf-8-sig", newline="\r\n")
    assert hashed(text) != hashed(text.replace("0.75", "0.76"))
    for old, new in [("probability = 0.2", "probability = 20"), ("claim", "clam"), ("= [", "[")]:
        with pytest.raises(bl.BabelError, match=r"mine\.toml is not a recipe"):
            hashed(text.replace(old, new))


@pytest.mark.parametrize(
    ("name", "kind"), [("decoder", decoder.DecoderRecipe), ("capacity", capacity.CapacityRecipe)]
)
def test_the_frozen_results_are_of_the_shipped_recipes(name, kind):
    stored, recipe = (
        study.read(study.FROZEN / f"studies/{name}.json"),
        kind.load(STUDIES / f"{name}.toml"),
    )
    assert stored["recipe_hash"] == recipe.stamp()["recipe_hash"]
    scored = recipe.scored(stored["results"].get("models", stored["results"]))
    assert scored == stored["results"]["forecasts"]
    assert None not in [row["outcome"] for row in scored["outcomes"]]
    assert kind.load(STUDIES / f"{name}-sonar.toml").forecasts == []
