"""PCL v2 on ImageNet: ResNet-50 with an MLP head. `evaluate` runs the VOC 2007 SVMs.

Without VOC, `evaluate` writes the clusters of the training images.
"""

from pathlib import Path

import torch

from extensions import ClusterRefresh, Cosine, Schedule, Steps
from ignite_tasks.data.image_crops import CenterCrops
from ignite_tasks.data.image_folder import ImageFolders, find_training_images
from ignite_tasks.pcl import PCL, ClusterReport, KNNMonitor, QueueReport, ViewPairs, voc_svm

data = "data/imagenet"
voc = None  # the VOC2007 directory; None takes data/VOCdevkit/VOC2007 if that exists
arch = "resnet50"
mlp = True
views = "v2"
cosine = True
size = 224
lr = 0.03
momentum = 0.9
weight_decay = 1e-4
lr_steps = []  # epochs at which lr falls tenfold; [] is cosine decay if `cosine`, else [120, 160]
low_dim = 128  # the size of the embeddings
key_momentum = 0.999
temperature = 0.2
negatives = 16384
clusters = [25000, 50000, 100000]
warmup = 20
bn_groups = 8  # the published runs' 8 GPUs
mask_duplicates = True
mask_same_image = True
svm_costs = [0.5]

batchsize = 256
epoch = 200
best = "epoch", "max"  # the last epoch: losses before and after warm-up are not comparable
precision = "bf16"
compile = True
cuda_graph = True

folders = ImageFolders(data)
images = folders.split(find_training_images(data), labelled=False)
val_set = CenterCrops(folders.split("val", optional=True), size)
dataset = ViewPairs(images, views, size), val_set

model = PCL(
    arch,
    mlp=mlp,
    dimensions=low_dim,
    negatives=negatives,
    key_momentum=key_momentum,
    temperature=temperature,
    bn_groups=bn_groups,
    mask_duplicates=mask_duplicates,
    mask_same_image=mask_same_image,
)
optimizer = torch.optim.SGD(
    model.encoder_q.parameters(), lr=lr, momentum=momentum, weight_decay=weight_decay
)

steps = Steps(lr_steps or [120, 160], "epoch")
curve = Cosine(epoch, "epoch") if cosine and not lr_steps else steps
extension = [
    (Schedule(curve), (1, "epoch")),
    QueueReport(),
    ClusterRefresh(CenterCrops(images, size), clusters, warmup),
    KNNMonitor(CenterCrops(folders.split("train"), size)),
]

cluster_report = ClusterReport(CenterCrops(images, size), clusters)
predict = cluster_report.predict


def evaluate(run):
    root = voc or Path("data/VOCdevkit/VOC2007")
    if voc or root.is_dir():
        return voc_svm(run, root=root, costs=svm_costs, size=size)
    return cluster_report.evaluate(run)
