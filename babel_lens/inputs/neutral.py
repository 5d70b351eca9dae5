"""English about nothing in particular. neutral.toml says what each list of texts is for."""

import tomllib
from pathlib import Path

_TEXTS = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))

OPENINGS, SENTENCES, ORDINARY = _TEXTS["openings"], _TEXTS["sentences"], _TEXTS["ordinary"]
PASSAGES = _TEXTS["passages"]
