"""PCL on part of Fashion-MNIST, in minutes on a CPU. With --set clusters=[] it is MoCo."""

from functools import partial

import torch

from extensions import ClusterRefresh, Cosine, Schedule, Steps
from ignite_tasks.pcl import PCL, KNNMonitor, QueueReport, SmallConvNet, features_of_file
from ignite_tasks.pcl.small_images import SmallImages, SmallViewPairs, fashion_mnist

data = "/usr/share/datasets/fashion-mnist"
train_images = 10000
lr = 0.12
momentum = 0.9
weight_decay = 5e-4
lr_steps = []  # epochs at which the learning rate falls tenfold; [] selects cosine decay
low_dim = 128  # the size of the embeddings
key_momentum = 0.99
mask_same_image = True
clusters = [100, 200]
negatives = 1024
warmup = 10
min_area = 0.6

batchsize = 128
epoch = 25
best = "epoch", "max"  # the last epoch: losses before and after warm-up are not comparable
precision = "bf16"

images = SmallImages(partial(fashion_mnist, data, "train", train_images), size=28)
val_set = SmallImages(partial(fashion_mnist, data, "t10k"), size=28)
dataset = SmallViewPairs(images, min_area, flip=True), val_set

model = PCL(
    SmallConvNet(stride=2),
    mlp=True,
    dimensions=low_dim,
    negatives=negatives,
    key_momentum=key_momentum,
    bn_groups=2,
    mask_same_image=mask_same_image,
)
optimizer = torch.optim.SGD(
    model.encoder_q.parameters(), lr=lr, momentum=momentum, weight_decay=weight_decay
)

monitor = KNNMonitor(images, trigger=(5, "epoch"))
curve = Steps(lr_steps, "epoch") if lr_steps else Cosine(epoch, "epoch")
extension = [
    (Schedule(curve), (1, "epoch")),
    QueueReport(),
    ClusterRefresh(images, clusters, warmup, restarts=2),
    monitor,
]

evaluate = partial(monitor.score, dataset=val_set)
predict = partial(features_of_file, val_set)
