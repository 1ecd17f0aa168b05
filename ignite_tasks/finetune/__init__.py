"""A classifier for a directory of videos or images, on a pretrained backbone."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
