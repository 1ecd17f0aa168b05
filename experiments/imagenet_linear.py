"""The linear probe on ImageNet. `weights` is a pre-training run, an export or a checkpoint."""

import torch

from extensions import Schedule, Steps
from ignite_tasks.data.image_crops import CenterCrops, RandomCrops
from ignite_tasks.data.image_folder import ImageFolders
from ignite_tasks.pcl import BackboneUnchanged, LinearProbe

data = "data/imagenet"
weights = "results/imagenet_pcl_v2-00"
arch = "resnet50"
size = 224
lr = 5.0
momentum = 0.9
weight_decay = 0.0
lr_steps = [60, 80]  # epochs at which the learning rate falls tenfold

batchsize = 256
epoch = 100
precision = "bf16"
compile = True
cuda_graph = True

folders = ImageFolders(data)
dataset = RandomCrops(folders.split("train"), size), CenterCrops(folders.split("val"), size)

model = LinearProbe(arch, len(folders.classes))
optimizer = torch.optim.SGD(
    model.head_parameters(), lr=lr, momentum=momentum, weight_decay=weight_decay
)

extension = [(Schedule(Steps(lr_steps, "epoch")), (1, "epoch")), BackboneUnchanged(model)]
