"""Video captioning with the hierarchical context-aware network (HCN), and its metrics."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
