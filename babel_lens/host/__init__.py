"""Model access: the only code that tells a TransformerBridge from a HookedTransformer."""

from babel_lens.host.model import Host, Model, load_model
from babel_lens.host.runner import Hooks, Runner, Tap, Trace

__all__ = ["Hooks", "Host", "Model", "Runner", "Tap", "Trace", "load_model"]
