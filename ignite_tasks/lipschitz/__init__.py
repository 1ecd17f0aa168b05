"""Lipschitz-margin training (Tsuzuku, Sato and Sugiyama, 2018), its baselines and its attacks."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
