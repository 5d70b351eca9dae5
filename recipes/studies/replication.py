"""Rewrite the table in docs/replication.md from frozen/. Each verdict follows from its figures."""

import json
import re
from statistics import median

import scipy.stats
import torch
from safetensors.torch import load_file
from study import FROZEN, ROOT, block_mean, read

import babel_lens as bl

PAGE = ROOT / "docs/replication.md"
PAPER = json.loads((ROOT / "recipes/studies/paper-figures.json").read_text())
ANCHOR = 0.1871

account, compact = (
    bl.Account.load(FROZEN / f"{n}/account-paper.json") for n in ("paper", "compact")
)
layout = read(FROZEN / "paper/codec.json")["layout"]
(wall_cell,) = (c for c in account.cells if (c.regime, c.boundary) == ("repetition", 5))
WALL_FLOOR = wall_cell.floor.relative.mean


def study(name, folder="studies"):
    return read(FROZEN / folder / f"{name}.json")["results"]


def shown(estimate):
    return str(bl.Estimate(**estimate))


def share(count, total):
    low, high = scipy.stats.binomtest(int(count), total).proportion_ci(method="wilson")
    return f"{int(count):,} of {total:,}, {count / total:.0%} [{low:.0%}, {high:.0%}]"


def verdict(holds, fully=True):
    return "not reproduced" if not holds else "holds" if fully else "holds with a caveat"


def the_account():
    cells, figures = account.cells, account.summary()
    sizes = [
        ours.length / theirs for ours, theirs in zip(account.noise, PAPER["noise"], strict=True)
    ]
    floors = [c.floor_of(k) / PAPER[k][c.regime][c.boundary] for c in cells for k in c.verdict]
    yield (
        "Floors: the noise that costs the anchor on prose, and its cost elsewhere",
        "13 sizes, 78 floors",
        f"Sizes are {min(sizes):.2f} to {max(sizes):.2f} times the paper's, and floors "
        f"{min(floors):.2f} to {max(floors):.2f} times",
        verdict(min(sizes + floors) > 0.85 and max(sizes + floors) < 1.15),
    )
    clear = sum(c.kl.high <= min(map(c.floor_of, c.verdict)) for c in cells)
    yield (
        "The account: every cell is under its floor",
        "39 of 39, and 36 on the legacy floor; mean KL 0.121",
        f"{account.passed()}, and {account.passed('legacy')}; {clear} with the whole interval "
        f"under both. Mean KL {sum(c.kl.mean for c in cells) / len(cells):.3f}",
        verdict(account.passed() == 39),
    )
    yield (
        "The count survives stricter floors",
        "34 at 0.9 of the floor, 26 at 0.8",
        "{} and {}".format(*figures["passed_by_scale"].values()),
        verdict(min(figures["passed_by_scale"].values()) >= 26),
    )
    yield (
        "The doors and the token term alone pass few cells",
        "6",
        f"{account.opened()}",
        verdict(account.opened() < 39 / 2),
    )
    yield (
        "No cell needs over 64 unnamed dimensions",
        "39, counting 14 of the corridor's 35",
        f"{figures['within_papers_allowance']}; {figures['within_allowance']} counting all 35",
        verdict(figures["within_papers_allowance"] == 39, figures["within_allowance"] == 39),
    )
    tried = [g for g in account.grains if g.rotated is not None]
    moved = max(abs(g.rotated - g.ladder[g.grain]) for g in tried)
    worse = [g.random / g.ladder[g.grain] for g in tried]
    yield (
        "The price does not depend on the basis within the span",
        "No change",
        f"It moves by {moved:.0e}, as it must. Random axes for the corridor and the fold cost "
        f"{min(worse):.1f} to {max(worse):.1f} times as much",
        verdict(moved < 1e-4),
    )
    passed = sum(c.pca.mean <= c.floor_of("relative") for c in cells)
    cheaper = sum(c.pca.mean < c.kl.mean for c in cells)
    yield (
        "The construction is needed: equal-rank PCA as a baseline",
        "Not reported",
        f"PCA at each boundary, with no token term, passes {passed} cells and is cheaper in "
        f"{cheaper}. On prose at b6: {cells[6].pca} against {cells[6].kl}",
        verdict(passed < account.passed()),
    )


def the_doors():
    found = study("doors")
    names = {"attention": "Attention", "mlp": "Interior MLPs", "union": "Both", "front": "MLP 0"}
    for (group, name), rank in zip(names.items(), (128, 240, 385, 13), strict=True):
        door, seen = found[group], found[f"{group}, in sample"]["on_fit_text"][str(rank)]
        kl = door["curves"]["refined"][str(rank)]
        yield (
            f"Door width: {name}",
            f"{rank}",
            "{refined} refined, {weighted} weighted, {pooled} by plain SVD. ".format(
                **door["least"]
            )
            + f"At {rank}, KL is {shown(kl)}; {seen['mean']:.3f} if fitted and scored on the same "
            "512 tokens",
            verdict(kl["mean"] <= ANCHOR),
        )


def the_core():
    overlap, alone = layout["core_overlap"], account.grains[6].ladder
    least = min(overlap)
    yield (
        "Doors fitted on different text share a core",
        "19 dimensions",
        f"Our 19 lie {least:.2f} to {max(overlap):.2f} inside five doors, where chance "
        f"is {128 / 768:.2f}. The 19 is a budget, not a count. Read alone, they leave "
        f"{alone['core']:.1f} of {alone['mean']:.1f} nats on prose at b6",
        verdict(least > 0.8, least > 0.99),
    )


def the_wall():
    wall = study("wall")
    grain, reads, causal, circuit = (wall[k] for k in ("by_grain", "reads", "causal", "circuit"))
    yield (
        "The wall: the span fails on repetition at b5",
        "3.46",
        f"{shown(grain['span'])}, against a floor of {WALL_FLOOR:.3f}",
        verdict(grain["span"]["low"] > WALL_FLOOR, grain["span"]["high"] > 3.46 / 2),
    )
    own = compact.cells[account.cells.index(wall_cell)]
    yield (
        "The wall remains under a per-boundary basis",
        "Not tested",
        f"A fold of 48 costs {shown(grain['fold'])}, PCA at 487 {wall_cell.pca}, and the compact "
        f"codec at {own.rank} {own.kl}",
        verdict(min(grain["fold"]["mean"], wall_cell.pca.mean, own.kl.mean) > WALL_FLOOR),
    )
    width, ratio = wall["geometry"].values()
    yield (
        "It is wide, and special to repetition",
        "159 dimensions; 5.6 times prose's variance",
        f"{width}; {ratio:.1f} times",
        verdict(width > 100, ratio > 3),
    )
    yield (
        "It can be read from b2, and not from the token",
        "R² 0.55 and -0.22",
        f"{shown(reads['boundary 2'])} and {shown(reads['token'])}",
        verdict(reads["boundary 2"]["low"] > 0.5, reads["token"]["low"] < 0.1),
    )
    yield (
        "Removing 8 of its dimensions makes the model leave the repeat",
        "0.045 to 0.098",
        "{clean:.3f} to {removed:.3f}; random ones {null_median:.3f}, p = {p:.2f}".format(**causal),
        verdict(causal["p"] <= 0.05),
    )
    yield (
        "MLP 0 writes most of it",
        "78%",
        f"{circuit['share_lost']['MLP 0']:.0%}",
        verdict(circuit["share_lost"]["MLP 0"] > 0.5),
    )
    yield (
        "A splice of six writers cannot rebuild it",
        "2.58, levelling off at rank 128 of MLP 0",
        f"Our six cost {shown(circuit['spliced'])}, and at rank 128 "
        f"{shown(circuit['by_width_of_mlp_0']['128'])}. Random sets: median "
        f"{median(circuit['random_sets']):.2f}",
        verdict(circuit["spliced"]["low"] > WALL_FLOOR),
    )


def the_variance():
    found = study("variance")["b11"]
    top, last = found["top five"], found["last half"]
    yield (
        "Variance says little about behaviour",
        "Five late directions hold 38% to 64% of the variance, and almost no behaviour",
        f"At b11 the top five hold {top['variance']:.0%} and cost {shown(top['kl'])} to remove; "
        f"the last half hold {last['variance']:.0%} and cost {shown(last['kl'])}. Over 15 "
        f"principal axes, variance and cost have a rank correlation of {found['spearman']:.2f}",
        verdict(found["spearman"] < 0.5),
    )


def the_students():
    found = study("students")
    for b, theirs in {
        5: "0.112; twin 1.536",
        6: "0.026; twin 0.254",
        7: "0.067; twin 0.329",
    }.items():
        floor = account.cells[26 + b].floor.relative.mean
        kl, (own, twin) = found["holdout"][str(b)], layout["rung_kl"][str(b)]
        fresh, periods = (
            [row[str(b)]["mean"] for name, row in found.items() if name.startswith(kind)]
            for kind in ("fresh", "period")
        )
        yield (
            f"The linear rung at b{b} is under its floor, and half its twin",
            theirs,
            f"{shown(kl)}, floor {floor:.3f}. On validation segments {own:.3f}; twin {twin:.2f}. "
            f"Five fresh sets: median {median(fresh):.3f}. Periods 24, 48 and 100: at most "
            f"{max(periods):.3f}. Copy fidelity {found['fidelity'][str(b)]:.2f}",
            verdict(kl["mean"] <= floor and own <= twin / 2, median(fresh) <= floor),
        )
    students = found["students"]["students"]
    linear = students["linear"]["kl"]
    yield (
        "Of three students at b5, the linear one is best",
        "0.112 linear, 0.354 MLP, 0.345 attention",
        ", ".join(f"{shown(s['kl'])} {name}" for name, s in students.items())
        + f". Twins cost at least {min(s['twin_kl']['mean'] for s in students.values()):.1f}",
        verdict(all(linear["high"] < students[n]["kl"]["low"] for n in ("MLP", "attention"))),
    )
    yield (
        "The larger two memorise their segments",
        "0.001 seen, about 0.35 unseen",
        "On the same late positions, seen and unseen: "
        + "; ".join(
            f"{s['seen_kl']:.3f} and {s['unseen_kl']:.3f} {n}" for n, s in students.items()
        ),
        verdict(
            all(
                students[n]["unseen_kl"] > 10 * students[n]["seen_kl"] for n in ("MLP", "attention")
            )
        ),
    )


def the_names():
    evidence = load_file(FROZEN / "paper/lexicon.safetensors")
    stable, q = (
        torch.stack([evidence[f"b{b}.{name}"] for b in range(len(account.noise))])
        for name in ("push_stable", "q")
    )
    by_rule = stable.any(-1).sum(-1) >= 2  # some test is stable in two regimes of three
    by_test = q <= read(FROZEN / "paper/lexicon.json")["header"]["q"]
    rule, test = (v[:, layout["ends"]["doors"] :] for v in (by_rule, by_test))
    yield (
        "About half of the corridor and fold channels can be named",
        "54%; 26% after correction",
        f"By the paper's rule, with 999 nulls: {share(rule.sum(), rule.numel())}. By a "
        f"description tested on unseen text: {share(test.sum(), test.numel())}. Of all "
        f"{by_rule.numel():,} channels, {by_rule.float().mean():.0%} and "
        f"{by_test.float().mean():.0%}",
        verdict(rule.float().mean() > 0.26, rule.float().mean() > 0.45),
    )


def the_instruments():
    found = study("instruments", "paper")
    seams = [result for name, result in found.items() if name.startswith("seam")]
    within = {k: sum(seam[k] <= ANCHOR for seam in seams) for k in ("linear", "copy", "ablate")}
    certified = sum(seam["certified"] for seam in seams)
    yield (
        "Seams: a linear map carries the core from each boundary to the next",
        "36 of 36",
        f"{within['linear']} are within the anchor, and {certified} also beat copying and the "
        f"mean. But copying is within it at {within['copy']}, and the mean at {within['ablate']}. "
        f"Mean KL over seams {block_mean([seam['linear'] for seam in seams])}",
        verdict(within["linear"] >= 33, certified == 36 and within["ablate"] < 18),
    )
    yield (
        "The inverse is exact",
        "Relative error 1.8e-4",
        f"{max(found['round_trip']):.1e}",
        verdict(max(found["round_trip"]) < 1e-3),
    )
    core = found["off_span core"]
    yield (
        "Far along the first core field, the model's response is structured",
        "1.58 times a random push's",
        f"{core['ratio']:.2f} times, p = {core['p']:.2f}",
        verdict(core["verdict"] == "structured"),
    )
    dark = found["dark_ladder"]
    best, random = (dark[k] for k in ("ranks", "random"))
    yield (
        "The dark remainder is diffuse",
        "256 directions close 0.48 of the gap; random ones 0.38",
        f"Of {list(best)[-1]} dark directions, "
        + "; ".join(
            f"{r} close {best[r]['gap_share']:.2f}, and random ones {random[r]['gap_share']:.2f}"
            for r in ("32", "128", "256")
        )
        + f". With 32, closure is {shown(best['32']['closure']['pooled'])}",
        verdict(dark["verdict"] == "diffuse"),
    )


def the_speak_test():
    speak = bl.SpeakTest.load(FROZEN / "paper/speak-paper.json")
    figures, edits = speak.summary(), speak.edits
    yield (
        "Speak, tier 1: the state can be rebuilt",
        "39 of 39",
        f"{figures['cells_passed']} under both floors, from text with one decimal",
        verdict(figures["cells_passed"] >= 36, figures["reconstruct"]),
    )
    cell = next(cell for cell in speak.transplants if cell.boundary == speak.boundary)
    yield (
        "Speak, tier 2: a transplant carries the context",
        "Closure 0.947; noise 0.186",
        f"{cell.codec.paper} with {cell.rank} axes; noise {cell.noise.paper}; PCA {cell.pca.paper}",
        verdict(figures["transplant"]),
    )
    yield (
        "Speak, tier 3: an edit steers its own vocabulary",
        "3 of 4 chosen axes",
        f"Of named channels drawn at random, {share(figures['steering'], len(edits))}",
        verdict(figures["steering"] >= len(edits) / 2, figures["edit"]),
    )
    echo = median(edit.echo / edit.response for edit in edits)
    yield (
        "Echo: the response is mostly the push itself",
        "94%, on one axis",
        f"Median {echo:.0%}. Steering beyond the echo: {share(figures['beyond_echo'], len(edits))}",
        verdict(echo > 0.5),
    )


def the_gauge():
    found = study("gauge")
    push, control = (found[k]["second period"] for k in ("front door", "positive control"))
    yield (
        "The rung at b6 is no lever",
        "A push moves copying by -0.004, within chance",
        f"{shown(push['effect'])}, p = {push['p']:.2f}; along its strongest output, p = "
        f"{found['strongest output']['second period']['p']:.2f}. The positive control: "
        f"{shown(control['effect'])}, p = {control['p']:.2f}",
        verdict(push["p"] > 0.05 >= control["p"]),
    )
    r = found["gauge"]["mean output"]
    yield (
        "Nor is it much of a gauge of copying",
        "r = 0.18, under a bar of 0.3",
        f"r = {shown(r)}",
        verdict(abs(r["mean"]) < 0.3),
    )
    heard = [found[f"listeners, {name}"] for name in ("front door", "strongest output")]
    yield (
        "Listeners: one later reading hears the push",
        "1 of 38 readings",
        f"{len(heard[0]['found'])} of {6 * layout['ends']['fold']:,} channels, and "
        f"{len(heard[1]['found'])} for its strongest output. A planted listener gives "
        f"{heard[0]['control']:.1f} sigmas, against a threshold of {heard[0]['null95']:.1f}",
        verdict(heard[0]["verdict"] == "concentrated"),
    )


SECTIONS = {
    the_account: "babel-lens account paper",
    the_doors: "doors.py",
    the_core: "babel-lens fit gpt2 --recipe paper",
    the_wall: "wall.py",
    the_variance: "variance.py",
    the_students: "students.py",
    the_names: "babel-lens name",
    the_instruments: "paper_instruments.py",
    the_speak_test: "babel-lens speak paper",
    the_gauge: "gauge.py",
}


def table():
    rows = [("Claim", "The paper", "Ours", "Verdict", "Command"), ("---",) * 5]
    rows += [(*row, f"`{command}`") for section, command in SECTIONS.items() for row in section()]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


if __name__ == "__main__":
    page = re.sub(r"(?m)(^\|.*\n)+", lambda _: table(), PAGE.read_text("utf-8"), count=1)
    PAGE.write_text(page, encoding="utf-8")
