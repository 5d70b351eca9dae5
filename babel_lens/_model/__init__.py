"""Model access: the only code that knows a model's family, or which host runs it.

To add a family, give it a row in tests/families.py. Most need no more, since the model is asked
and not imitated; what sets one apart goes in `LanguageModel`, in model.py.
"""

from babel_lens._model.checkpoints import load_model
from babel_lens._model.generation import generate, written_mask
from babel_lens._model.head import Head
from babel_lens._model.identity import Identified, Identity, job_key
from babel_lens._model.model import (
    EMBED_SITE,
    Boundaries,
    Hooks,
    LanguageModel,
    Model,
    require_finite,
    write_sites,
)
from babel_lens._model.runner import CHUNK_TOKENS, Recording, Runner
from babel_lens._model.text import Chat, Prompts, is_chat
from babel_lens._model.watching import Tap
