"""The paper's replication: its construction, its speak test and its instruments. It is optional."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, submodules=["instruments"])
