from .cache import build_once as build_once
from .cache import download as download
from .image_crops import CenterCrops as CenterCrops
from .image_crops import RandomCrops as RandomCrops
from .image_folder import ImageFolders as ImageFolders
from .learned import Learned as Learned
from .reading import BadSample as BadSample
