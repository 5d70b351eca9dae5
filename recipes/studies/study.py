"""What the study scripts share: a few statistics, and a place for results."""

import hashlib
import json
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import scipy.stats
import torch
import typer
from numpy.typing import ArrayLike
from sklearn.linear_model import Ridge
from torch import Tensor
from tqdm.auto import tqdm

import babel_lens as bl

ROOT = Path(__file__).parents[2]
FROZEN = ROOT / "frozen"
PACKAGES = "babel-lens", "torch", "transformer-lens", "transformers"


def spread(rows: Tensor, count: int) -> Tensor:
    """At most `count` rows, evenly spaced."""
    count = min(count, len(rows))
    return rows[torch.arange(count) * len(rows) // count]


def block_mean(values: ArrayLike) -> bl.Estimate:
    """With a 95% interval from resampling the values."""
    values = np.asarray(values, dtype=np.float64)
    drawn = scipy.stats.bootstrap([values], np.mean, n_resamples=2000, method="percentile", rng=0)
    return bl.Estimate(float(values.mean()), *map(float, drawn.confidence_interval))


def p_value(found: Tensor, null: Tensor) -> float:
    """Ties count against what was found."""
    return (1 + int((null >= found).sum())) / (1 + len(null))


def ridge(inputs: Tensor, targets: Tensor) -> Callable[[Tensor], Tensor]:
    """An affine map, damped by a thousandth of the inputs' mean eigenvalue, as in the paper."""
    x, y = (rows.flatten(0, -2).double().numpy() for rows in (inputs, targets))
    fitted = Ridge(alpha=1e-3 * len(x) * x.var(0).mean()).fit(x, y)
    weight, bias = (torch.tensor(part).float() for part in (fitted.coef_, fitted.intercept_))
    return lambda new: new @ weight.T + bias


def top_directions(rows: Tensor) -> Tensor:
    """Right singular vectors, largest first."""
    rows = rows.flatten(0, -2)
    return torch.linalg.eigh((rows.T @ rows).double()).eigenvectors.T.flip(0).float()


def as_json(value: object) -> str:
    return json.dumps(value, indent=1, default=lambda result: result.to_dict()) + "\n"


def sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def envelope(kind: str, content: object) -> str:
    return as_json({"format": 1, "kind": kind, "content": content})


def read(path: Path) -> Any:
    """The content of a JSON file of docs/formats.md."""
    return json.loads(path.read_bytes())["content"]


def write(path: Path, text: str) -> None:
    """A kill leaves the old file or the whole new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    rough = path.with_name(f".{path.name}")
    rough.write_bytes(text.encode())
    rough.replace(path)


def markdown(header: Sequence[object], rows: Sequence[Sequence[object]], none: str = "") -> str:
    """A table, and an empty line."""

    def shown(cell: object) -> str:
        return none if cell is None else f"{cell:.3f}" if isinstance(cell, float) else str(cell)

    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(map(shown, line))} |\n" for line in lines) + "\n"


def publish(path: Path, results: object, tables: str = "", **provenance: object) -> None:
    """Write a study's results, any tables beside them, and their lines in the folder's manifest."""
    versions = {name: version(name) for name in PACKAGES}
    texts = {path: envelope("instruments", provenance | {"versions": versions, "results": results})}
    if tables:
        print(tables)
        texts[path.with_suffix(".md")] = tables.rstrip() + "\n"
    manifest = path.with_name("manifest.json")
    listed = read(manifest) if manifest.exists() else {}
    listed |= {file.name: sha256(text) for file, text in texts.items()}
    write(manifest, envelope("manifest", dict(sorted(listed.items()))))
    for file, text in texts.items():
        write(file, text)


def run_jobs(
    path: Path, jobs: Mapping[str, Callable[[], object]], splits: Mapping[str, Any], codec: str
) -> None:
    """Run and publish the jobs. A killed run resumes, unless its script, text or codec changed."""
    hashes = {regime: split.hashes() for regime, split in splits.items()}
    inputs = Path(sys.argv[0]).read_text("utf-8"), hashes, read(FROZEN / codec / "lexicon.json")
    unfinished = path.parent / "partial" / f"{path.stem}-{sha256(as_json(inputs))[:16]}.json"
    results = read(unfinished) if unfinished.exists() else {}
    for name in tqdm([name for name in jobs if name not in results], path.stem):
        results[name] = jobs[name]()
        print(results[name])
        write(unfinished, envelope("step", results))
    publish(path, results, splits=hashes)
    unfinished.unlink()


def command(main: Callable[..., None]) -> None:
    """Run `main` on the command line's arguments. A bad input gives a message, not a traceback."""
    try:
        typer.run(main)
    except (bl.BabelError, OSError) as error:
        sys.exit(str(error))
