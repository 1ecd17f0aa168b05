"""Groups a directory of unlabelled images: a short PCL run from ImageNet weights."""

from imagenet_pcl_v2 import *

data = "data/images"
arch = "resnet18"
weights = "https://huggingface.co/timm/resnet18.a1_in1k/resolve/main/model.safetensors"
mlp = False
size = 128
lr = 0.003
key_momentum = 0.95
negatives = 256
clusters = [20]
warmup = 1
bn_groups = 2

batchsize = 64
epoch = 5
compile = False
cuda_graph = False
