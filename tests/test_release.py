"""What a release stored still opens, and every public name is documented."""

import inspect
import json
from pathlib import Path

import pytest
from public_names import parameters, public_objects

import babel_lens as bl
from babel_lens._display.tables import Shown

RELEASE = Path(__file__).parent / "fixtures/release-7ef83c9"
FROZEN = json.loads((RELEASE / "frozen.json").read_text())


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
