"""Build the API reference from the docstrings, with pdoc: api.py FOLDER"""

import sys
from pathlib import Path

import pdoc
from public_names import public_objects

import babel_lens as bl


def build(folder: Path) -> None:
    # The package imports its names on first use, and pdoc looks only at those that it holds.
    vars(bl).update({name: getattr(bl, name) for name in bl.__all__})
    public = public_objects()
    exported = [value for name, value in public.items() if name.startswith("bl.")]
    returned = {
        value.__name__: value
        for name, value in public.items()
        if name.endswith(">") and value not in exported
    }
    vars(bl).update(returned)
    first = ["load_model", "BabelLens", "concept", "generate", "Meter"]
    bl.__all__ = list(dict.fromkeys([*first, *bl.__all__, *sorted(returned)]))
    pdoc.render.configure(show_source=False)
    pdoc.pdoc("babel_lens", output_directory=folder)


if __name__ == "__main__":
    build(Path(sys.argv[1]))
