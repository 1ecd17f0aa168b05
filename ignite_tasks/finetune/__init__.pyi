from .backbone import Backbone as Backbone
from .datasets import build_datasets as build_datasets
from .datasets import open_data as open_data
from .feature_cache import FeatureCache as FeatureCache
from .network import FinetuneNetwork as FinetuneNetwork
from .recipe import build_optimizers as build_optimizers
from .recipe import select_freezing as select_freezing
from .recipe import select_view_count as select_view_count
