import re
import tomllib
from itertools import combinations

import pytest

import babel_lens as bl
from babel_lens._jobs.storage import shipped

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


def test_json_lines_keep_answers_that_continue_a_word(tmp_path):
    pairs = bl.Pairs([("It is un", "It is re", "done", "made")])
    pairs.save(tmp_path / "mine.jsonl")
    assert bl.Pairs.load(tmp_path / "mine.jsonl")[0].answer == "done"
    assert bl.Pairs(pairs.to_dict()["pairs"]) == pairs != bl.Pairs(ROWS)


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
        ("a.xlsx", "", "not a .csv"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, name, text, cause):
    with pytest.raises(bl.BabelError, match=cause):
        load(tmp_path, text, name)


@pytest.mark.parametrize("rows", ["a.csv", [], [("a", "b", "c")], ["abcd"], [("a", "b", 1, 2)]])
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
