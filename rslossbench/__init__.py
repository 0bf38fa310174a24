"""Find out which loss and model work on remote-sensing data whose sources label different things."""

import lazy_loader

# The public names are listed in __init__.pyi. Every plugin imports this package, so it must not import torch or NumPy.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
