"""What a release made public stays. Add to the snapshots; never take from them."""

import inspect
import json
from pathlib import Path

import pytest
from surface import parameters, public_objects, surface

import babel_lens as bl
from babel_lens.display.tables import Shown

RELEASE = Path(__file__).parent / "fixtures/release-7ef83c9"
RELEASED = json.loads((RELEASE / "surface.json").read_text())
FROZEN = json.loads((RELEASE / "frozen.json").read_text())


def breaks(released, now):
    """The calls that the released parameters allowed, and today's do not."""
    known = {parameter.lstrip("*").partition("=")[0] for parameter in released}
    found = [f"needs {p}" for p in now if "=" not in p and p.lstrip("*") not in known]
    for place, old in enumerate(released):
        places = [p.lstrip("*") for p in now] if old[0] == "*" else now[place : place + 1]
        old = old.lstrip("*")
        if not any(new == old or ("=" not in old and new.startswith(f"{old}=")) for new in places):
            found.append(f"lost {old}")
    return found


def test_every_released_name_parameter_and_flag_is_still_there():
    now = surface()
    assert not set(RELEASED) - set(now)
    faults = {name: breaks(old, now[name]) for name, old in RELEASED.items() if old is not None}
    assert not {name: found for name, found in faults.items() if found}


@pytest.mark.parametrize(
    ("now", "broken"),
    [
        (["a", "b=1", "*c=2", "*d=3"], False),
        (["a=0", "b=1", "c=2"], False),
        (["b=1", "a", "*c=2"], True),
        (["a", "*b=1", "*c=2"], True),
        (["a", "b=1", "*c=3"], True),
        (["a", "b=1", "*c=2", "*d"], True),
    ],
)
def test_the_surface_may_only_grow(now, broken):
    assert bool(breaks(["a", "b=1", "*c=2"], now)) == broken


@pytest.mark.gpt2
@pytest.mark.parametrize("name", FROZEN)
def test_released_glosses_still_write_and_released_labels_still_find_their_channels(gpt2, name):
    lens, gloss = bl.BabelLens.from_pretrained(gpt2, name), RELEASE / f"gloss-{name}.txt"
    gloss = bl.Gloss.load(gloss)
    price = bl.Meter(gpt2, gloss.tokens).kl(lens.write(gloss))
    assert price.mean == pytest.approx(FROZEN[name]["kl"], abs=1e-4)
    assert (lens.read(gloss.tokens, 3).z[3] - gloss.z[3]).abs().max() < 0.06
    for key, label in FROZEN[name]["labels"].items():
        assert lens.lexicon[key].label == label or lens.lexicon[label].id == key


def test_every_public_name_has_a_docstring_that_names_its_arguments():
    faults = []
    for name, value in public_objects().items():
        if value is None or name.endswith("__") or name == "bl.Hooks":
            continue
        is_class = inspect.isclass(value)
        text = (value.__doc__ if is_class else inspect.getdoc(value)) or ""
        is_made_by_users = is_class and name[0] != "<" and not issubclass(value, Shown | Exception)
        given = parameters(value) if inspect.isfunction(value) or is_made_by_users else []
        faults += [(name, p) for p in given if f"`{p.lstrip('*.').partition('=')[0]}`" not in text]
        faults += [name] * (not text or (is_class and text.startswith(f"{value.__name__}(")))
    assert not faults
