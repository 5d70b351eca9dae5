import csv
import re
import tomllib
from itertools import combinations

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import babel_lens as bl
from babel_lens._jobs.storage import digest, shipped

ROWS = [
    ("The cat, by the sofa", "The cats, by the sofa", " is", " are", "agreement"),
    ("Zoë said: un", "Zoë said: re", " 5", " café", "odd"),
]
HEADER = "prompt,other_prompt,answer,other_answer,family"
CLEAN = f"""{HEADER}
"The cat, by the sofa","The cats, by the sofa", is, are,agreement
Zoë said: un,Zoë said: re, 5, café,odd
"""
SEMICOLONS = "\n".join(";".join(row) for row in [HEADER.split(","), *ROWS])
# All that the parts have in common. None is used as a noun or a name.
SHARED = """a and are at ate bad because but by called eat everyone for from go good had happy has
have he her himself his i in is it knows my not of or our outside ran she so speak stayed that the
themselves then they this to up was we went were"""


def load(tmp_path, text, name="mine.csv"):
    (tmp_path / name).write_bytes(text.encode())
    return bl.Pairs.load(tmp_path / name)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        SEMICOLONS,
        SEMICOLONS.replace(";", "\t"),
        SEMICOLONS.replace("; ", ";"),  # a spreadsheet has dropped the answers' spaces
        SEMICOLONS.replace(";", " ; "),
        SEMICOLONS.replace("\n", ";;\n;;;;\n\n"),
        "My pairs, second draft\n\n" + CLEAN.replace(HEADER, HEADER.title().replace("_", " ")),
        CLEAN.replace("agreement\n", f"agreement\n{HEADER}\n"),
    ],
)
def test_a_table_gives_the_same_pairs_however_it_was_saved(tmp_path, text):
    assert load(tmp_path, text) == bl.Pairs(ROWS)


def chat(text):
    return [{"role": "user", "content": text}]


AWKWARD = [
    ("He is walk", "He has walk", "ing", "ed", "endings"),
    ("It costs", "Il coûte", " $", " £", "=money"),
    ("=1+", "- a list\n", "1", "\n", "endings"),
    (" From 1732 to 17", " From 1701 to 17", ["33", "34"], ["02", " 03"], "sets"),
    (chat('Say "yes", 😀'), chat("Say no"), "Yes", ["No", "no"], "chats"),
]


@pytest.mark.parametrize("name", ["mine.jsonl", "mine.csv"])
def test_saved_pairs_come_back_whole(tmp_path, name):
    bl.Pairs(ROWS).save(tmp_path / name)
    bl.Pairs(AWKWARD).save(tmp_path / name)
    assert list(bl.Pairs.load(tmp_path / name)) == AWKWARD
    assert list(bl.Pairs(bl.Pairs(AWKWARD).to_dict()["pairs"])) == AWKWARD


def test_saved_pairs_survive_a_spreadsheet_that_trims_its_cells(tmp_path):
    rows = [*AWKWARD[:2], *ROWS, AWKWARD[4]]
    bl.Pairs(rows).save(tmp_path / "mine.csv")
    cells = pd.read_csv(tmp_path / "mine.csv", dtype=str).map(str.strip)
    assert not cells.map(lambda cell: cell[0] in "=+-@" or cell.isdigit()).any(axis=None)
    typed = "The cat;The cats;is;are;sets\n"
    pairs = load(tmp_path, cells.to_csv(sep=";", index=False) + typed, "edited.csv")
    assert list(pairs) == [*rows, ("The cat", "The cats", " is", " are", "sets")]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("mine.csv", f"{HEADER},notes\n"),
        ("mine.csv", "\ufeff" + HEADER.replace("family", "notes,family\r\n")),
        ("mine.jsonl", '{"prompt": "a", "notes": "mine", "family": "b"}\n'),
    ],
)
def test_saving_replaces_no_other_file(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    with pytest.raises(bl.BabelError, match="exists"):
        bl.Pairs(ROWS).save(tmp_path / name)


def test_a_table_from_pandas_gives_no_ending_a_space(tmp_path):
    frame = bl.Pairs(AWKWARD[:1]).to_frame()
    assert list(load(tmp_path, frame.to_csv(index=False))) == list(bl.Pairs(frame)) == AWKWARD[:1]
    assert bl.Pairs(ROWS).to_frame().answer.tolist() == [" is", " 5"]


@settings(max_examples=60)
@given(st.lists(st.text("a1 $,", min_size=1, max_size=3), min_size=4, max_size=4, unique=True))
def test_every_space_survives_saving_and_pandas(tmp_path_factory, cells):
    pairs, folder = bl.Pairs([cells]), tmp_path_factory.getbasetemp()
    pairs.save(folder / "saved.csv")
    assert bl.Pairs.load(folder / "saved.csv") == load(folder, pairs.to_frame().to_csv()) == pairs


def test_a_table_from_pandas_keeps_its_spaces_chats_and_sets(tmp_path):
    rows = [*ROWS, AWKWARD[1], ("It ends", "It goes on", " .", ",", "odd"), *AWKWARD[3:]]
    rows[-1] = (*rows[-1][:2], ["Yes", "yes"], *rows[-1][3:])
    assert list(load(tmp_path, bl.Pairs(rows).to_frame().to_csv())) == rows


def test_quotes_in_a_table_with_tabs_are_text(tmp_path):
    row = ('"Come here," said the man, and', '"Come here," said the woman, and', " he", " she", "x")
    assert list(load(tmp_path, HEADER.replace(",", "\t") + "\n" + "\t".join(row), "a.tsv")) == [row]


def test_a_header_among_the_rows_is_no_pair():
    assert list(bl.Pairs(csv.reader(f"{CLEAN}\n".splitlines()))) == ROWS


@pytest.mark.parametrize("name", ["theirs.csv", "theirs.jsonl"])
def test_other_columns_are_named_and_can_be_mapped(tmp_path, name):
    names = ["clean_prefix", "patch_prefix", "clean_answer", "patch_answer", "case"]
    frame = pd.DataFrame(ROWS, columns=names)
    text = frame.to_csv() if name.endswith("csv") else frame.to_json(orient="records", lines=True)
    with pytest.raises(bl.BabelError, match=r"clean_prefix.*columns=.*--column prompt=NAME"):
        load(tmp_path, text, name)
    columns = dict(zip(HEADER.split(","), names, strict=True))
    assert list(bl.Pairs.load(tmp_path / name, columns=columns)) == ROWS
    for wrong, cause in [({"family": "kind"}, "no kind"), ({"case": "family"}, "must map")]:
        with pytest.raises(bl.BabelError, match=cause):
            bl.Pairs.load(tmp_path / name, columns=columns | wrong)


def test_plain_pairs_have_the_digest_that_task_channels_store():
    assert digest([list(bl.Pairs(ROWS)), 8]) == digest([ROWS, 8])


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.csv", "a,b,c,d", "no header"),
        ("a.csv", HEADER, "no pairs"),
        ("a.csv", f"{HEADER}\na,b,c", "line 2: its other_answer"),
        ("a.csv", f"{HEADER}\n\nwell, a,well, b,c,d,e", "line 3 has more cells"),
        ("a.csv", f"{HEADER}\na,a,c,d", "line 2: the two prompts must differ"),
        ("a.jsonl", '\n{"prompt": "a"}', "line 2 has no other_prompt"),
        ("a.jsonl", "{oops", "line 1"),
        (
            "a.csv",
            f"{HEADER}\nHe,They, is, are\nHe is walk,He has walk,ing,ed",
            "line 3.*its space",
        ),
        ("a.csv", f"{HEADER}\nFrom 1732 to 17,From 1701 to 17,33,02", r'as \["33"\]'),
        ("a.csv", f'{HEADER}\n"Come," he said,b,c,d', "line 2.*quotes"),
        ("a.csv", f"{HEADER}\nIt costs,Il coûte,$,£".replace(",", ", "), "its space"),
        ("a.csv", f'{HEADER}\na,b,"[32, 33]",d', "a list of texts"),
        ("a.xlsx", "", "not a .csv"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, name, text, cause):
    with pytest.raises(bl.BabelError, match=cause):
        load(tmp_path, text, name)


@pytest.mark.parametrize(
    "rows", ["a.csv", [], [("a", "b", "c")], ["abcd"], [("a", "b", 1, 2)], [("a", "b", [], "c")]]
)
def test_bad_rows_are_refused(rows):
    with pytest.raises(bl.BabelError):
        bl.Pairs(rows)


def test_a_family_is_picked_by_its_name():
    assert list(bl.Pairs(ROWS)["odd"]) == ROWS[1:]
    with pytest.raises(bl.BabelError, match="agreement"):
        bl.Pairs(ROWS)["even"]


def test_the_builtin_parts_share_their_families_and_no_template_name_or_noun():
    suite = tomllib.loads((shipped("recipes") / "pairs" / "builtin.toml").read_text())
    for one, other in combinations(suite, 2):
        pairs = [bl.Pairs.builtin(part) for part in (one, other)]
        assert pairs[0].families == pairs[1].families
        assert len(pairs[0].families) >= 10
        words = [set(re.findall(r"\w+", str([p[:4] for p in own]).lower())) for own in pairs]
        assert words[0] & words[1] <= set(SHARED.split())
        forms = [{t for ts in suite[p]["templates"].values() for t in ts} for p in (one, other)]
        assert not forms[0] & forms[1]


def test_a_familys_case_does_not_matter_and_korean_answers_get_their_space(tmp_path):
    rows = [HEADER, "고양이가,개가,운다,짖는다,Sound", "猫が,犬が,鳴く,吠える,SOUND"]
    (tmp_path / "a.csv").write_text("\n".join(rows), encoding="utf-8")
    pairs = bl.Pairs.load(tmp_path / "a.csv")
    assert pairs.families == ["Sound"] and [pair.answer for pair in pairs] == [" 운다", "鳴く"]
