"""babel-lens: read, explain and steer a language model through its residual stream.

Names are imported on first use, so that the command starts without waiting for PyTorch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
