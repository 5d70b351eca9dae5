"""Model access: the only code that knows a model's family, or which host runs it."""

from babel_lens.host.generation import generate
from babel_lens.host.loading import load_model
from babel_lens.host.model import (
    EMBED_SITE,
    Boundaries,
    Hooks,
    Host,
    Model,
    Prompts,
    require_finite,
    write_sites,
)
from babel_lens.host.runner import CHUNK_TOKENS, Runner, Trace
from babel_lens.host.watching import Tap
