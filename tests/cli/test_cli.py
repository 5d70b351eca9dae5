import io
import json
import shutil
import subprocess
import sys
from importlib import import_module

import pytest
import torch
from conftest import BRIDGE, RECIPE, tiny_model, tiny_sae, toy_text

import babel_lens as bl
from babel_lens import cli


@pytest.fixture
def run(model, monkeypatch, capsys):
    """Runs the command on the tiny model, and gives its exit status and output."""
    monkeypatch.setattr(bl, "load_model", lambda name, **_: model, raising=False)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["babel-lens", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, capsys.readouterr().out

    return run


@pytest.fixture
def recipe(tmp_path):
    lines = [f"{s}.{k} = {json.dumps(v)}" for s, keys in RECIPE.items() for k, v in keys.items()]
    (tmp_path / "my recipe.toml").write_text("\n".join(lines))
    return tmp_path / "my recipe.toml"


def test_the_commands_from_fit_to_verify(run, lens, text_files, recipe, tmp_path):
    out = tmp_path / "my codec"
    (tmp_path / "labels.txt").write_text("b1.0 boats\n")
    corpus = [f"--corpus={name}={path}" for name, path in text_files.items()]

    def result(*arguments):
        status, text = run(*arguments)
        assert status == 0 and text.strip()
        return json.loads(run(*arguments, "--json")[1])

    assert result("fit", "tiny", *corpus, "--recipe", recipe, "--out", out)["ranks"] == [
        lens.rank(b) for b in lens.boundaries
    ]
    assert result("account", out, *corpus)["passed_relative"] == 8
    assert "heatmap" in (out / "account-own.html").read_text()
    named = result("name", out, *corpus, "--recipe", recipe, "--labels", tmp_path / "labels.txt")
    assert named["named"] == len(lens.lexicon.filter(named=True))
    reading = result(
        "read", "w1 ship", "--lens", out, "--boundary", 2, "--save", tmp_path / "gloss.txt"
    )
    assert [token["text"] for token in reading["tokens"]][-2:] == ["w1", "ship"]
    assert list(bl.Gloss.load(tmp_path / "gloss.txt").z) == [2]
    steered = result("steer", "w1 w2", "--lens", out, "--channel", "boats", "--sigmas", 9)
    assert steered["channels"] == {"b1.0": "boats"} and steered["plain"] != steered["steered"]
    unmoved = result("steer", "w1 w2", "--lens", out, "--channel", "boats", "--sigmas", 0)
    assert unmoved["plain"] == unmoved["steered"]
    assert result("speak", out, *corpus, "--recipe", recipe)["reconstruct"]
    assert result("verify", out, *corpus, "--model", "tiny")["passed"]
    (out / "speak-own.json").write_text("{}")
    assert run("verify", out)[0] == 1


def test_results_go_into_a_codec_that_is_named_by_a_relative_path(
    run, folder, text_files, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(folder, "mine")
    corpus = [f"--corpus={name}={path}" for name, path in text_files.items()]
    assert run("account", "mine", *corpus)[0] == 0
    assert [path.name for path in tmp_path.iterdir()] == ["mine"]
    assert (tmp_path / "mine" / "account-own.html").exists()


def test_compare_and_report(run, folder, text_files, recipe, tmp_path):
    tiny_sae().save_model(tmp_path / "my sae")
    corpus = [f"--corpus={name}={path}" for name, path in text_files.items()]
    options = "--lens", folder, "--recipe", recipe, "--sample", 0, "--out", tmp_path, "--json"
    status, text = run("compare", tmp_path / "my sae", *corpus, *options)
    saved = bl.Comparison.load(tmp_path / "compare-own.json")
    assert status == 0 and json.loads(text)["sae_wins"] == saved.sae_wins()
    assert [c.kind for c in saved.contenders][:3] == ["SAE", "codec", "PCA"]
    assert len(list(tmp_path.glob("compare-own-*.html"))) == 2
    assert run("report", folder, "--out", tmp_path / "page.html")[0] == 0
    assert "b1.0" in (tmp_path / "page.html").read_text("utf-8")


def test_trace_and_explain_take_a_file_with_its_own_columns(run, model, folder, tmp_path):
    rows = [(f"w1 w{n} w5", f"w1 w{n + 20} w5", " w7", " w8") for n in range(10, 14)]
    lines = ["clean;other prompt;answer;other answer", *(";".join(row) for row in rows)]
    (tmp_path / "mine.csv").write_text("\n".join(lines))
    asked = "--pairs", tmp_path / "mine.csv", "--column", "prompt=clean", "--json"
    with torch.no_grad():
        ids = torch.tensor([[model.tokenizer.encode(f"<s> {t}") for t in row[:2]] for row in rows])
        ours, theirs = (model(ids[:, side])[:, -1] for side in (0, 1))
    one, other = model.tokenizer.convert_tokens_to_ids(["w7", "w8"])
    gap = float(((ours - theirs)[:, one] - (ours - theirs)[:, other]).mean())

    files = "--save", tmp_path / "c.json", "--report", tmp_path / "c.html"
    assert json.loads(run("trace", *asked, *files)[1])["gap"]["mean"] == pytest.approx(
        gap, abs=1e-4
    )
    assert len(bl.Circuit.load(tmp_path / "c.json", model).questions) == 4
    files = "--save", tmp_path / "e.json", "--report", tmp_path / "e.html"
    assert run("explain", *asked, *files, "--lens", folder, "--boundary", 1)[0] == 0
    assert list(bl.Explanation.load(tmp_path / "e.json", model).balances) == [1]
    assert all("w7" in (tmp_path / name).read_text("utf-8") for name in ("c.html", "e.html"))


@pytest.mark.parametrize("prompt", ["w1", '[{"role": "user", "content": "w1"}]'])
def test_the_commands_lay_a_chat_out_by_its_template(run, model, folder, prompt, monkeypatch):
    template = "{% for m in messages %}{{ 'w60' if m.role == 'user' else 'w61' }} {{ m.content }} "
    template += "w62 {% endfor %}{% if add_generation_prompt %}w61 {% endif %}"
    monkeypatch.setattr(model.tokenizer, "chat_template", template)

    def tokens(*arguments):
        return json.loads(run(*arguments, prompt, "w7", "--baseline", "w2", "--json")[1])["tokens"]

    assert tokens("trace", "--chat") == ["w60", "w1", "w62", "w61"]
    assert tokens("explain", "--lens", folder, "--reply", "w3") == ["w60", "w1", "w62", "w61", "w3"]
    pushed = "--lens", folder, "--channel", "b1.0", "--sigmas", 3, "--json"
    steered = json.loads(run("steer", prompt, "--chat", *pushed)[1])
    assert steered["prompt"] == [{"role": "user", "content": "w1"}]


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ("explain w1 --plot README.md", "README.md"),
        ("explain w1 --report mine.html", "mine.html"),
        ("trace w1 --baseline w2 --report mine.html", "mine.html"),
        ("build tiny --corpus builtin --out .", "report.html"),
    ],
)
def test_a_users_own_file_is_kept_and_no_work_starts(run, arguments, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(bl, "load_model", lambda name, **_: pytest.fail("It was loaded."))
    (tmp_path / name).write_text("<p>Mine</p>")
    assert name in run(*arguments.split())[0] and (tmp_path / name).read_text() == "<p>Mine</p>"


@pytest.mark.gpt2
@pytest.mark.skipif(not BRIDGE, reason="it is the same on either host")
def test_the_demo_answers_all_four_questions(run, gpt2, tmp_path, monkeypatch):
    monkeypatch.setattr(bl, "load_model", lambda name, **_: gpt2)
    monkeypatch.setattr(import_module("babel_lens.cli.demo"), "SPARSE", 40)
    shown = json.loads(run("demo", "--out", tmp_path / "demo", "--json")[1])
    assert shown["circuit"]["verdict"] == "found"
    assert (9, 9) in {(node["block"], node["head"]) for node in shown["circuit"]["nodes"][:10]}
    assert shown["reading"]["tokens"][3]["text"] == " captain"
    assert shown["explanation"]["score"] == pytest.approx(shown["circuit"]["score"]["mean"], 1e-3)
    assert "wedding" in shown["steering"]["steered"] != shown["steering"]["plain"]
    assert {page.name for page in (tmp_path / "demo").iterdir()} == {"circuit.html", "report.html"}


def test_each_worker_asks_for_the_gpu_of_its_local_rank(run, model, folder, monkeypatch):
    asked = []
    monkeypatch.setattr(bl, "load_model", lambda name, device, dtype: asked.append(device) or model)
    monkeypatch.setenv("LOCAL_RANK", "3")
    for device in ("cuda", "cuda:1", "mps"):
        assert run("read", "w1", "--lens", folder, "--device", device)[0] == 0
    assert asked == ["cuda:3", "cuda:1", "mps"]


def test_the_commands_run_in_half_precision(run, text_files, recipe, tmp_path, monkeypatch):
    loaded, out = [], tmp_path / "half"

    def load_model(name, device, dtype):
        loaded.append(tiny_model().to(dtype))
        return loaded[-1]

    monkeypatch.setattr(bl, "load_model", load_model)
    corpus = f"--corpus={next(iter(text_files.values()))}"
    for command in [
        ("build", "tiny", corpus, "--recipe", recipe, "--out", out, "--boundary", 2),
        ("explain", "w1 w2 w3", "--lens", out),
        ("steer", "w1", "--lens", out, "--channel", "b2.0", "--sigmas", 3),
        ("verify", out, corpus),
    ]:
        assert run(*command, "--dtype", "bfloat16")[0] == 0
    assert [model.W_E.dtype for model in loaded] == [torch.bfloat16] * 4
    assert run("read", "w1", "--lens", out, "--dtype", "int4")[0] == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fit tiny --out x --corpus mine.txt", "There is no mine.txt"),
        ("fit tiny --out x --corpus a=1.txt --corpus a=2.txt", "NAME=PATH"),
        ("fit tiny --out x --corpus a=missing.txt", "There is no missing.txt"),
        ("fit tiny --out x --corpus builtin --recipe nope", "no recipe nope"),
        ("fit tiny --out x --corpus builtin --data .", "--data goes with"),
        ("fit tiny --out x --corpus paper --data .", "wikitext-2-raw-test.txt"),
        ("account nowhere --corpus builtin", "no codec in nowhere"),
        ("read w1", "another checkpoint"),
        ("trace", "either a prompt, or --pairs"),
        ("trace w1", "baseline"),
        ("trace --pairs p.csv --column clean", "FIELD=NAME"),
        ("trace [{role --chat", "not JSON"),
        ("steer w1 --channel b1.0 --away", "go with a concept"),
        ("read w1 --save=", "path is empty"),
        ("fit tiny --out= --corpus builtin", "path is empty"),
        ("fit tiny --out x --corpus news=", "path is empty"),
    ],
)
def test_mistakes_end_in_one_message(run, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    status, text = run(*arguments.split())
    assert status.startswith("babel-lens: ") and message in status and "\n" not in status
    assert not text and not list(tmp_path.iterdir())


def test_help_does_not_wait_for_torch():
    code = "import sys, babel_lens.cli; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_every_public_name_is_what_it_says():
    assert all(getattr(bl, name).__name__.endswith(name) for name in {*bl.__all__} - {"Hooks"})
    with pytest.raises(AttributeError):
        bl.Lens  # noqa: B018


def test_a_device_that_holds_no_numbers_is_refused():
    with pytest.raises(bl.BabelError, match="cannot use the device 'meta'"):
        bl.load_model("gpt2", device="meta")


def test_output_survives_a_console_with_few_characters(run, folder, lens, monkeypatch):
    console = io.TextIOWrapper(io.BytesIO(), "cp1252")
    monkeypatch.setattr(sys, "stdout", console)
    assert run("steer", "w1 船", "--lens", folder, "--channel", "b1.0", "--sigmas", 3)[0] == 0
    print(lens.read("w1 ship"), flush=True)
    assert b"w1 \\u8239" in console.buffer.getvalue()


def test_build_goes_from_a_model_to_a_report_and_a_dry_run_writes_nothing(
    run, text_files, recipe, tmp_path
):
    out, text = tmp_path / "lens", next(iter(text_files.values()))
    own = "--corpus", text, "--boundary", 2, "--json"
    build = "build", "tiny", "--recipe", recipe, "--out", out, *own
    assert list(json.loads(run(*build, "--dry-run")[1])["seconds"]) == ["fit", "account", "name"]
    assert json.loads(run("fit", *build[1:], "--dry-run")[1])["memory"] > 0
    assert not out.exists()
    assert [cell["boundary"] for cell in json.loads(run(*build)[1])["cells"]] == [2]
    assert "b2.0" in (out / "report.html").read_text("utf-8")
    assert run(*build)[0] == 0  # its own report may be replaced
    for job in ("account", "name"):
        assert list(json.loads(run(job, out, *own, "--dry-run")[1])["seconds"]) == [job]


@pytest.mark.parametrize("command", ["build", "fit"])
def test_a_bad_recipe_or_corpus_is_refused_before_the_model_is_loaded(
    command, run, tmp_path, monkeypatch
):
    monkeypatch.setattr(bl, "load_model", lambda name, **_: pytest.fail("It was loaded."))
    (tmp_path / "short.txt").write_text("Too short.")
    start = command, "tiny", "--out", tmp_path / "out", "--corpus"
    assert "no recipe" in run(*start, "builtin", "--recipe", "quik")[0]
    assert "Add text" in run(*start, tmp_path / "short.txt")[0]


def test_compare_asks_of_a_corpus_what_the_lens_needs(run, folder, tmp_path):
    tiny_sae().save_model(tmp_path / "sae")
    options = "--lens", folder, "--recipe", "compact", "--sample", 0, "--out", tmp_path / "out"
    (tmp_path / "enough.txt").write_text(toy_text(5, words=1000))  # too little for that recipe
    assert run("compare", tmp_path / "sae", "--corpus", tmp_path / "enough.txt", *options)[0] == 0


@pytest.mark.parametrize("command", ["account", "name", "speak", "compare"])
def test_a_job_on_a_lens_is_checked_before_the_model_is_loaded(
    command, run, folder, tmp_path, monkeypatch
):
    monkeypatch.setattr(bl, "load_model", lambda name, **_: pytest.fail("It was loaded."))
    (tmp_path / "short.txt").write_text("Too short.")
    lens = ["sae", "--lens", folder] if command == "compare" else [folder]
    start = command, *lens, "--model", "tiny", "--out", tmp_path / "out", "--corpus"
    assert "need 768 tokens" in run(*start, tmp_path / "short.txt")[0]
    assert command == "account" or "no recipe" in run(*start, "builtin", "--recipe", "quik")[0]
