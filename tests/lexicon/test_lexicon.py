import json
import shutil
from dataclasses import replace

import pytest
import torch
from conftest import CONTEXT, VOCAB, random_tokens

import babel_lens as bl
from babel_lens._model import LanguageModel
from babel_lens.codebook import codebook_of
from babel_lens.fit.mix import Source
from babel_lens.lexicon.lexicon import Entries
from babel_lens.naming.procedure import divide

AWKWARD = ["<script>alert(1)</script>", "[red]x[/red]", "=1+1", "two\nlines # b1.0=9", "\x1b[2J"]


@pytest.fixture
def own(model, folder, tmp_path):
    return bl.BabelLens.from_pretrained(model, shutil.copytree(folder, tmp_path / "own"))


def test_every_channel_is_adjudicated(lens):
    ids = [f"b{b}.{i}" for b in lens.boundaries for i in range(lens.rank(b))]
    assert [entry.id for entry in lens.lexicon] == ids
    assert all(entry.named == (entry.q <= 0.05) for entry in lens.lexicon)
    assert len({entry.evidence_hash for entry in lens.lexicon}) == len(ids)
    counts = lens.lexicon.overview().summary()
    assert counts["named"] + counts["no gloss"] + counts["underpowered"] == len(ids)
    assert 0 < counts["named"] < len(ids)
    assert counts["controls_passed"] < 0.09 * 200 * len(lens.boundaries)


def test_naming_leaves_the_reconstruction_alone(lens):
    embedding, states = LanguageModel(lens.model).observe(random_tokens())
    for b, plain in codebook_of(lens).codec.boundaries.items():
        assert not torch.allclose(plain.read, lens.codec(b).read)
        assert torch.allclose(
            *(c.reconstruct(states[b], embedding) for c in (plain, lens.codec(b))), atol=1e-4
        )


def test_readings_are_z_scores_and_trigger_tokens_raise_them(lens):
    tokens = random_tokens(200, 32)
    z = lens.read(tokens, 1).z[1][:, 1:]
    assert z.mean((0, 1)).abs().max() < 0.3 and (z.std((0, 1)) - 1).abs().max() < 0.25
    entry = max(lens.lexicon.filter(boundary=1), key=lambda entry: entry.shares["on"])
    assert (
        z[torch.isin(tokens[:, 1:], torch.tensor(entry.token_ids["on"]))][:, entry.index].mean()
        > 0.7
    )


def test_a_word_that_is_in_no_list_finds_its_neighbours(lens):
    def about(entry, ids):
        tokens = {name: [] for name in entry.tokens}
        lists = dict.fromkeys(entry.token_ids, ids)
        return replace(entry, verdict="named", tokens=tokens, token_ids=lists)

    topics = [list(range(10 + 5 * topic, 14 + 5 * topic)) for topic in range(4)]
    entries = Entries(LanguageModel(lens.model), list(map(about, lens.lexicon, topics)))
    for topic in range(4):  # each topic's fifth word
        assert entries.search(VOCAB[14 + 5 * topic])[0].id == f"b0.{topic}"


def test_search_filter_and_lookup(lens):
    lexicon = lens.lexicon
    word = lexicon.filter(named=True)[0].tokens["on"][0]
    found = lexicon.search(f' "{word.upper()}," ')
    assert 0 < len(found) < len(lexicon) and all(entry.named for entry in found)
    assert lexicon.search("b1.0")[0].id == "b1.0"
    assert not lexicon.search("zebra") and not lexicon.search("")
    assert {(e.boundary, e.named) for e in lexicon.filter(boundary=1, named=False)} == {(1, False)}
    assert lexicon[found[0].id] == lexicon[found[0].label] == found[0]
    with pytest.raises(bl.BabelError, match=r"no channel 'b1\.999'"):
        lexicon["b1.999"]


def test_labels_come_from_functions_mappings_and_files_and_are_kept(own, tmp_path):
    (tmp_path / "my labels.txt").write_bytes("\ufeff# mine\r\n\r\n b1.1 \t big  café \r\n".encode())
    own.lexicon.relabel(
        lambda entry: "first" if entry.index == 0 else None, source="model-labelled"
    )
    own.lexicon.relabel({"b1.0": "boats"})
    own.lexicon.relabel(tmp_path / "my labels.txt")
    own.save(tmp_path / "own")
    again = bl.BabelLens.from_pretrained(own.model, tmp_path / "own").lexicon
    assert list(again) == list(own.lexicon)
    assert [(again[k].label, again[k].label_source) for k in ("b0.0", "b1.0", "b1.1")] == [
        ("first", "model-labelled"),
        ("boats", "user"),
        ("big  café", "user"),
    ]
    assert again.search("boat")[0].id == "b1.0"
    with pytest.raises(bl.BabelError, match="Several channels"):
        again["first"]


def test_a_bad_label_changes_nothing_and_a_stale_one_is_refused(own, tmp_path):
    with pytest.raises(bl.BabelError, match="no channel"):
        own.lexicon.relabel({"b1.0": "fine", "b9.0": "wrong"})
    assert own.lexicon["b1.0"].label_source == "mechanical"
    own.lexicon.relabel({"b1.0": "fine"})
    own.save(tmp_path / "own")
    path = tmp_path / "own" / "labels.json"
    path.write_text(path.read_text().replace(own.lexicon["b1.0"].evidence_hash, "0" * 16))
    with pytest.raises(bl.BabelError, match="another lexicon"):
        bl.BabelLens.from_pretrained(own.model, path.parent)


@pytest.mark.parametrize("label", AWKWARD)
def test_labels_and_tokens_stay_text(own, label):
    own.lexicon.relabel(lambda entry: label)
    gloss = own.read(torch.arange(len(VOCAB) - 60, len(VOCAB)), 1)
    for shown in (gloss, own.lexicon, own.lexicon[0]):
        assert label.encode("unicode_escape").decode() in str(shown)
        assert "<script>" not in shown._repr_html_() and "\x1b" not in str(shown)
        assert json.dumps(label) in json.dumps(shown.to_dict())
    assert torch.allclose(bl.Gloss.from_text(gloss.to_text()).z[1], gloss.z[1], atol=0.051)


def test_reading_sees_the_users_edits_and_reports_what_is_unread(lens):
    tokens = random_tokens()
    clean = lens.read(tokens, 2)
    with lens.model.hooks(fwd_hooks=lens.substitute(2, full=False)):
        rebuilt = lens.read(tokens, 2)
    assert torch.allclose(rebuilt.z[2], clean.z[2], atol=1e-3)
    assert rebuilt.unread[2].max() < 1e-6 and clean.unread[2].mean() > 0.01


def test_bad_readings_are_explained(lens):
    for arguments, message in [
        (("",), "empty"),
        (("w1 " * (CONTEXT + 1),), "context"),
        (("w1", 7), "no boundary 7"),
        (("w1", "b1"), "no boundary"),
    ]:
        with pytest.raises(bl.BabelError, match=message):
            lens.read(*arguments)
    with pytest.raises(bl.BabelError, match="Run `name`"):
        bl.BabelLens(lens.model, codebook_of(lens).codec).lexicon["b1.0"]


def test_entries_behave_as_members(lens):
    entry = lens.lexicon["b1.0"]
    assert entry in lens.lexicon and "b1.0" in lens.lexicon and "b9.0" not in lens.lexicon
    assert len(lens.steer({entry, lens.lexicon["b2.0"]}, 1)) == 2


def test_labels_need_a_source_and_survive_naming_again(model, corpus, folder):
    lens = bl.BabelLens.from_pretrained(model, folder)
    with pytest.raises(bl.BabelError, match="who wrote"):
        lens.lexicon.relabel({"b1.0": "boats"}, source=None)
    lens.lexicon.relabel({"b1.0": "boats"})
    assert lens.name(corpus, out=folder)["b1.0"].label == "boats"


def test_membership_follows_lookup_and_another_lexicons_entry_is_refused(own, paper_lens):
    own.lexicon.relabel({"b1.0": "boats"})
    assert " Boats" in own.lexicon and "ships" not in own.lexicon and 3.5 not in own.lexicon
    theirs = paper_lens.lexicon["b1.0"]
    assert theirs not in own.lexicon
    for use in (
        lambda: own.steer(theirs, 3),
        lambda: own.transplant("w1", 1, channels=theirs, full=False),
        lambda: theirs.plot(own),
    ):
        with pytest.raises(bl.BabelError, match="another lens's lexicon"):
            use()


def test_text_that_two_sources_share_never_both_makes_and_tests_a_description():
    rows = random_tokens(30, 128)
    again = rows.flatten()[700:-68].view(-1, 256).flip(0)  # other blocks, in another order
    texts = divide([Source(rows, 0.7), Source(again, 0.3)], 2500, seed=0)
    making = b"".join(part.numpy().tobytes() for part in texts["making"])
    passages = [p for part in texts["unseen"] for p in part.unfold(1, 64, 1).flatten(0, 1)]
    assert passages and not any(p.numpy().tobytes() in making for p in passages)


def test_a_task_channels_id_is_not_taken_for_a_word_to_search_for(lens):
    with pytest.raises(bl.BabelError, match=r"task channel's id\. `lens\.tasks`"):
        lens.lexicon["b1.t0"]
    with pytest.raises(bl.BabelError, match="no task channel"):
        lens.steer("b1.t0", 3)
