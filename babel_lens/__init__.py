"""babel-lens: read, price and edit a language model's residual stream.

Names are imported on first use, so that the command starts without waiting for PyTorch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from babel_lens import extensions, hooks, instruments
    from babel_lens.account.results import Account
    from babel_lens.account.verification import verify
    from babel_lens.codec.boundary import BoundaryCodec
    from babel_lens.comparison.contest import compare
    from babel_lens.comparison.results import Comparison
    from babel_lens.concepts.concept import Concept
    from babel_lens.concepts.making import concept
    from babel_lens.errors import BabelError
    from babel_lens.explain.explanation import Explanation
    from babel_lens.explain.kept import Kept
    from babel_lens.hooks.sae import sae_hooks
    from babel_lens.host import Hooks, load_model
    from babel_lens.host.generation import generate
    from babel_lens.inputs.corpora import Corpus
    from babel_lens.inputs.pairs import Pairs
    from babel_lens.lens import BabelLens
    from babel_lens.lexicon.entries import Entry
    from babel_lens.lexicon.lexicon import Lexicon
    from babel_lens.lexicon.reading import Gloss
    from babel_lens.maths.stats import Estimate
    from babel_lens.measure.meter import Meter, Price
    from babel_lens.speak.results import SpeakTest

_HOMES = {
    "Account": "account.results",
    "BabelError": "errors",
    "BabelLens": "lens",
    "BoundaryCodec": "codec.boundary",
    "Comparison": "comparison.results",
    "Concept": "concepts.concept",
    "Corpus": "inputs.corpora",
    "Entry": "lexicon.entries",
    "Estimate": "maths.stats",
    "Explanation": "explain.explanation",
    "Gloss": "lexicon.reading",
    "Hooks": "host",
    "Kept": "explain.kept",
    "Lexicon": "lexicon.lexicon",
    "Meter": "measure.meter",
    "Pairs": "inputs.pairs",
    "Price": "measure.meter",
    "SpeakTest": "speak.results",
    "compare": "comparison.contest",
    "concept": "concepts.making",
    "extensions": "extensions",
    "generate": "host.generation",
    "hooks": "hooks",
    "instruments": "instruments",
    "load_model": "host",
    "sae_hooks": "hooks.sae",
    "verify": "account.verification",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'babel_lens' has no attribute {name!r}")
    module = import_module(f"babel_lens.{_HOMES[name]}")
    return module if name == _HOMES[name] else getattr(module, name)


def __dir__() -> list[str]:
    return __all__
