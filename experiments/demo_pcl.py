"""PCL on scikit-learn's 8 x 8 digits. It needs no download and no GPU."""

from functools import partial

import torch

from extensions import ClusterRefresh, Cosine, Schedule, Steps
from ignite_tasks.pcl import PCL, KNNMonitor, QueueReport, SmallConvNet, features_of_file
from ignite_tasks.pcl.small_images import SmallImages, SmallViewPairs, digits

lr = 0.06
momentum = 0.9
weight_decay = 1e-4
lr_steps = []  # epochs at which the learning rate falls tenfold; [] selects cosine decay
low_dim = 64  # the size of the embeddings
key_momentum = 0.95
mask_same_image = True
clusters = [20, 40, 60]
negatives = 512
warmup = 5

batchsize = 100
epoch = 30
best = "epoch", "max"  # the last epoch: losses before and after warm-up are not comparable

images = SmallImages(partial(digits, train=True), size=8)
val_set = SmallImages(partial(digits, train=False), size=8)
dataset = SmallViewPairs(images, min_area=0.6), val_set

model = PCL(
    SmallConvNet(),
    dimensions=low_dim,
    negatives=negatives,
    key_momentum=key_momentum,
    bn_groups=2,
    mask_same_image=mask_same_image,
)
optimizer = torch.optim.SGD(
    model.encoder_q.parameters(), lr=lr, momentum=momentum, weight_decay=weight_decay
)

monitor = KNNMonitor(images)
curve = Steps(lr_steps, "epoch") if lr_steps else Cosine(epoch, "epoch")
extension = [
    (Schedule(curve), (1, "epoch")),
    QueueReport(),
    ClusterRefresh(images, clusters, warmup),
    monitor,
]

evaluate = partial(monitor.score, dataset=val_set)
predict = partial(features_of_file, val_set)
