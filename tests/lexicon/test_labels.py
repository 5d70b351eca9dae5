"""Labels and ids outlast every later step, a spreadsheet, and a second lens on the same folder."""

import csv
import random
import shutil
from itertools import count

import pytest
import torch
from conftest import BRIDGE, RECIPE, VOCAB, state_under, toy_text
from kills import kill_after

import babel_lens as bl
from babel_lens.data.corpora import Text

pytestmark = pytest.mark.skipif(not BRIDGE, reason="files and labels are the same on either host")

SMALL = RECIPE | {
    "splits": {"block": 32, "validation": 3, "holdout": 3},
    "floors": {"tolerance": 0.3, "anchor": 0.3},
    "mix": {"sampled": 0, "builtin": 0},
    "basis": {"tokens": 1024},
    "refine": {"steps": 0},
    "naming": {"tokens": 2000, "gloss_nulls": 39, "push_nulls": 19, "sites": 2},
}
TEXT, OTHER = (bl.Corpus("own", {"tales": Text(toy_text(seed, 4000))}) for seed in (0, 1))
TOKENS = torch.tensor([[0, 3, 4]])


def pairs_for(model, first):
    """Pairs that the model gets right, since their answers are its own."""
    prompts = [f"w1 w{n}" for n in range(first, first + 16)]
    ids = torch.tensor([[0, 3, n + 2] for n in range(first, first + 16)])
    answers = [f" {VOCAB[2 + n]}" for n in model(ids)[:, -1, 2:90].argmax(-1)]
    rows = zip(prompts[:8], prompts[8:], answers[:8], answers[8:], strict=True)
    return bl.Pairs([row for row in rows if row[2] != row[3]])


def push(lens, key):
    """The direction in which steering moves the model's own state."""
    b = int(key[1])
    pushed, clean = (state_under(lens.model, TOKENS, b, h) for h in (lens.steer(key, 1), []))
    return torch.nn.functional.normalize((pushed - clean)[0, 1], dim=0)


@pytest.fixture(scope="module")
def widened(model, tmp_path_factory):
    """A named boundary, with task channels that are not named."""
    lens = bl.BabelLens.fit(model, TEXT, SMALL, boundaries=1)
    lens.name(TEXT)
    lens.lexicon.relabel({"b1.1": "older"})
    lens.widen(pairs_for(model, 10), channels=2).save(out := tmp_path_factory.mktemp("widened"))
    return out


@pytest.fixture
def home(widened, tmp_path):
    return shutil.copytree(widened, tmp_path / "k")


@pytest.fixture
def opened(model, home):
    return lambda folder=home: bl.BabelLens.from_pretrained(model, folder)


def test_a_stale_lens_takes_nothing_from_the_folder(opened, home, model):
    stale, busy = opened(), opened()
    busy.lexicon.relabel({"b1.1": "newer"})
    busy.name_tasks(TEXT)
    busy.save(home)
    named = opened()
    busy.tasks.relabel({"b1.t0": "mine"})
    busy.widen(pairs_for(model, 40), channels=2).save(home)
    named.tasks.relabel({"b1.t1": "theirs"})
    named.save(home), stale.save(home)
    last = opened()
    assert last.lexicon["b1.1"].label == "newer" and last.rank(1, full=True) > stale.rank(
        1, full=True
    )
    assert [entry.label for entry in last.tasks] == ["mine", "theirs"]
    assert torch.allclose(last.tasks["b1.t0"].vector(last), busy.tasks["b1.t0"].vector())


def test_what_conflicts_is_refused_and_the_folder_stays(opened, home, model):
    before = {path: path.read_bytes() for path in home.iterdir()}
    described = opened()
    described.name(OTHER)
    for other in (described, opened().widen(pairs_for(model, 40), channels=2, afresh=True)):
        with pytest.raises(bl.BabelError, match="Choose a new folder"):
            other.save(home)
    assert {path: path.read_bytes() for path in home.iterdir()} == before


def test_naming_on_other_text_keeps_ids_and_labels(opened, tmp_path):
    lens = opened()
    held, tasks = lens.lexicon, lens.name_tasks(TEXT)
    tasks.relabel({"b1.t0": "mine"})
    before = {entry.id: (push(lens, entry.id), entry.score) for entry in [*held, *tasks]}
    lens.name(OTHER), lens.name_tasks(TEXT), lens.name_tasks(OTHER)
    held.relabel({"b1.0": "through the lexicon that was held"})
    lens.save(tmp_path / "new")
    again = opened(tmp_path / "new")
    for entry in [*again.lexicon, *again.tasks]:
        direction, score = before[entry.id]
        assert torch.allclose(push(again, entry.id), direction, atol=1e-4) and entry.score != score
    assert [entry.label[:7] for entry in again.lexicon[:2]] == ["through", "older"]
    assert again.tasks["b1.t0"].label == "mine"


def test_a_coordinates_id_never_comes_to_mean_a_channel(model):
    lens = bl.BabelLens.fit(model, TEXT, SMALL, boundaries=[1, 2])
    gloss = bl.Gloss.from_text(lens.read(TOKENS, 2).to_text())
    assert list(gloss.to_frame()["id"][:2]) == ["b2.c0", "b2.c1"]
    assert torch.equal(push(lens, "b1.c1"), push(lens, "b1.1"))
    lens.name(TEXT, boundaries=1)
    for key in ("b1.c0", "b1.c1", "b1.1"):
        with pytest.raises(bl.BabelError, match="before boundary 1 was named"):
            lens.steer(key, 1)
    assert lens.steer(lens.lexicon["b1.1"], 1) and lens.steer(["b1.0", "b2.c0"], 1)
    assert lens.write(gloss)
    lens.name(TEXT)
    with pytest.raises(bl.BabelError, match="another lexicon"):
        lens.write(gloss)


def test_a_widened_lens_shares_no_labels_with_its_parent(opened, model):
    lens = opened()
    lens.widen(pairs_for(model, 40), channels=2).lexicon.relabel({"b1.1": "the wider one's"})
    assert lens.lexicon["b1.1"].label == "older"


def test_a_sheet_changes_only_what_was_edited_in_it(opened, tmp_path):
    lens, sheet = opened(), tmp_path / "labels.csv"
    lens.lexicon.relabel({"b1.0": "café", "b1.1": "=1+1"})
    lens.lexicon.export(sheet)
    with sheet.open(encoding="utf-8-sig", newline="") as file:  # as a spreadsheet reads it
        rows = list(csv.reader(file))
    assert sheet.read_bytes().startswith(b"\xef\xbb\xbf") and rows[1][3] == "café"
    assert not rows[2][3].startswith("=")

    restored = opened().lexicon
    restored.relabel(sheet)
    assert restored["b1.0"].label == "café"

    rows[1][3] = "boats"
    with sheet.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)
    with pytest.raises(bl.BabelError, match="no sheet without new labels"):
        lens.lexicon.export(sheet)
    lens.lexicon.relabel({"b1.1": "newer", "b1.2": "new"})
    rest = list(lens.lexicon[1:])
    lens.lexicon.relabel(sheet)
    assert lens.lexicon["b1.0"].label == "boats" and list(lens.lexicon[1:]) == rest
    lens.lexicon.export(sheet)


def test_an_old_sheets_mechanical_labels_do_not_become_the_users(opened, tmp_path):
    lens = opened()
    lens.lexicon.export(sheet := tmp_path / "labels.csv")
    before, after = [entry.label for entry in lens.lexicon], list(lens.name(OTHER))
    assert before != [entry.label for entry in after]
    lens.lexicon.relabel(sheet)
    assert list(lens.lexicon) == after


def test_a_frame_relabels(opened):
    lexicon = opened().lexicon
    frame, rest = lexicon.to_frame(), list(lexicon[1:])
    frame.loc[0, "label"] = "boats"
    lexicon.relabel(frame)
    assert lexicon["b1.0"].label == "boats" and list(lexicon[1:]) == rest
    lexicon.relabel(lambda entry: "years")
    assert (
        lexicon["b1.0"].label == "years" and "years (b1)" in lexicon and "years (b2)" not in lexicon
    )


def test_a_copy_has_the_folders_results_wherever_it_is_made(opened, home, model, monkeypatch):
    monkeypatch.chdir(home.parent)
    monkeypatch.setenv("HOME", str(home.parent))
    lens = opened("k")
    lens.account(TEXT, out="~/k")
    lens.kept(pairs_for(model, 10)).save("~/k/kept-mine.json")
    (home / "notes.json").write_text('{"mine": 1}')
    monkeypatch.chdir(home)
    lens.save("~/copy")
    copied = {path.name for path in (home.parent / "copy").iterdir()}
    assert copied == {path.name for path in home.iterdir()} - {"notes.json"}
    assert {"kept-mine.json", "account-own.json"} < copied


def test_measuring_one_fisher_matrix_leaves_the_others(opened, tmp_path, monkeypatch):
    lens = opened()
    fitted = lens.fisher(1)
    monkeypatch.setattr("babel_lens.fit.gradients.varied_text", lambda *_: [TOKENS.repeat(4, 4)])
    assert not torch.equal(lens.fisher(2), fitted)
    lens.save(tmp_path / "copy")
    assert torch.equal(lens.fisher(1), fitted)
    assert torch.equal(opened(tmp_path / "copy").fisher(1), fitted)


def contents(lens):
    """Each label that somebody wrote, and the direction of each id that has an entry."""
    book = lens.codebook
    entries = [entry for b in book.boundaries for entry in book.entries_at(b, full=True)]
    labels = {entry.id: entry.label for entry in entries if entry.label_source == "user"}
    directions = {e.id: torch.nn.functional.normalize(e.vector(lens), dim=0) for e in entries}
    return labels, directions, {b: lens.rank(b, full=True) for b in book.boundaries}


@pytest.mark.parametrize("seed", range(2))
def test_two_lenses_and_kills_lose_no_label_and_no_result(model, home, opened, seed):
    """A label is a rising number, so a later one is a larger one."""
    rng, lenses, pairs = random.Random(seed), [opened(), opened()], pairs_for(model, 40)
    lenses[0].lexicon.relabel({"b1.1": "00"})
    lenses[0].save(home)
    stored, saves = contents(opened()), 0

    def relabel(lens):
        key = rng.choice(sorted(contents(lens)[1])[:2] + sorted(contents(lens)[1])[-2:])
        (lens.tasks if "t" in key else lens.lexicon).relabel({key: f"{next(steps):02}"})

    def fit(lens):
        bl.BabelLens.fit(model, TEXT, SMALL, out=home, boundaries=rng.choice([0, 2]))

    actions = {
        "relabel": relabel,
        "save": lambda lens: lens.save(home),
        "fit": fit,
        "name": lambda lens: lens.name(TEXT, out=rng.choice([home, None])),
        "name_tasks": lambda lens: lens.name_tasks(TEXT),
        "widen": lambda lens: lenses.__setitem__(who, lens.widen(pairs, channels=2)),
        "open": lambda lens: lenses.__setitem__(who, opened()),
    }
    plan = ["relabel"] * 12 + ["save"] * 14 + 2 * [*actions][2:]
    steps = count(1)
    for action in rng.sample(plan, len(plan)):
        who, limit = rng.randrange(2), rng.choice([999, 999, rng.randrange(30)])
        held = contents(lenses[who])
        try:
            is_done = kill_after(limit, lambda: actions[action](lenses[who])) < limit  # noqa: B023
        except bl.BabelError as refusal:
            assert "new folder" in str(refusal) or "Load its folder again" in str(refusal)
            is_done = False
        now = contents(opened())
        kept = [(stored, now)] + [(held, now)] * (action == "save" and is_done)
        kept += [(held, contents(lenses[who]))] * (action != "open")
        for (labels, directions, ranks), after in kept:
            assert all(after[0][key] >= label or label == "older" for key, label in labels.items())
            assert all(torch.allclose(after[1][k], v, atol=1e-3) for k, v in directions.items())
            assert all(after[2][b] >= rank for b, rank in ranks.items())
        stored, saves = now, saves + (action == "save" and is_done)
    assert saves >= 4 and len(stored[0]) > 1


def test_a_sheet_is_refused_where_its_ids_mean_other_directions(model, home, tmp_path):
    lens, other = bl.BabelLens.from_pretrained(model, home), fitted_on(model, OTHER)
    lens.lexicon.export(sheet := tmp_path / "sheet.csv")
    with pytest.raises(bl.BabelError, match="another direction"):
        other.lexicon.relabel(sheet)
    edited = lens.lexicon.to_frame()[:1].assign(label="newer")
    lens.name(OTHER)  # it describes the same directions afresh
    lens.lexicon.relabel(edited)
    assert lens.lexicon["b1.0"].label == "newer"


def fitted_on(model, text):
    lens = bl.BabelLens.fit(model, text, SMALL, boundaries=1)
    lens.name(text)
    return lens


def test_a_restored_label_keeps_its_source(model, home):
    lens, bare = (bl.BabelLens.from_pretrained(model, home) for _ in range(2))
    lens.lexicon.relabel({"b1.0": "a guess", "b1.2": "another"}, source="model-labelled")
    bare.lexicon.relabel(lens.lexicon.to_frame().replace({"label": {"another": "my own"}}))
    assert [bare.lexicon[key].label_source for key in ("a guess", "my own")] == [
        "model-labelled",
        "user",
    ]


def test_naming_into_a_new_folder_takes_the_task_channels_along(model, home, tmp_path):
    lens = bl.BabelLens.from_pretrained(model, home)
    lens.name_tasks(TEXT).relabel({"b1.t0": "mine"})
    lens.name(OTHER, out=tmp_path / "new")
    new = bl.BabelLens.from_pretrained(model, tmp_path / "new")
    assert new.tasks["b1.t0"].label == "mine" and new.fisher(1).equal(lens.fisher(1))


def test_an_export_through_a_link_reaches_its_target(model, home, tmp_path):
    (link := tmp_path / "link.csv").symlink_to(target := tmp_path / "target.csv")
    bl.BabelLens.from_pretrained(model, home).lexicon.export(link)
    assert link.is_symlink() and "older" in target.read_text("utf-8")


def test_a_task_sheet_outlasts_naming_and_widening_but_not_new_task_channels(model, home):
    lens = bl.BabelLens.from_pretrained(model, home)
    sheet = lens.name_tasks(TEXT).to_frame()[:1].assign(label="mine")
    wider, other = (lens.widen(pairs_for(model, 40), channels=2, afresh=a) for a in (False, True))
    wider.name_tasks(OTHER).relabel(sheet)
    assert wider.tasks["mine"].id == "b1.t0"
    with pytest.raises(bl.BabelError, match="another direction"):
        other.name_tasks(TEXT).relabel(sheet)
