"""babel-lens: read, price and edit a language model's residual stream.

Names are imported on first use, so that the command starts without waiting for PyTorch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from babel_lens import extensions, hooks, instruments
    from babel_lens.account import Account
    from babel_lens.corpora import Corpus
    from babel_lens.errors import BabelError
    from babel_lens.gloss import Gloss
    from babel_lens.host import load_model
    from babel_lens.host.generation import generate
    from babel_lens.lens import BabelLens
    from babel_lens.meter import Meter
    from babel_lens.sae.pricing import compare
    from babel_lens.sae.results import Comparison
    from babel_lens.sae.splice import sae_hooks
    from babel_lens.speak.results import SpeakTest
    from babel_lens.verification import verify

_HOMES = {
    "Account": "account",
    "BabelError": "errors",
    "BabelLens": "lens",
    "Comparison": "sae.results",
    "Corpus": "corpora",
    "Gloss": "gloss",
    "Meter": "meter",
    "SpeakTest": "speak.results",
    "compare": "sae.pricing",
    "extensions": "extensions",
    "generate": "host.generation",
    "hooks": "hooks",
    "instruments": "instruments",
    "load_model": "host",
    "sae_hooks": "sae.splice",
    "verify": "verification",
}
__all__ = [
    "Account",
    "BabelError",
    "BabelLens",
    "Comparison",
    "Corpus",
    "Gloss",
    "Meter",
    "SpeakTest",
    "compare",
    "extensions",
    "generate",
    "hooks",
    "instruments",
    "load_model",
    "sae_hooks",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'babel_lens' has no attribute {name!r}")
    module = import_module(f"babel_lens.{_HOMES[name]}")
    return module if name == _HOMES[name] else getattr(module, name)


def __dir__() -> list[str]:
    return __all__
