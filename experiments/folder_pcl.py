"""myPCL: a labelled warm-up on pre_train/, then PCL on train/. `evaluate` scores test/.

`evaluate` also writes the clusters of train/.
"""

import torch

from extensions import ClusterRefresh, Cosine, Schedule, Steps
from ignite_tasks.data.image_crops import CenterCrops
from ignite_tasks.data.image_folder import ImageFolders
from ignite_tasks.pcl import (
    PCL,
    ClusterReport,
    KNNMonitor,
    LabelledWarmUp,
    QueueReport,
    svm_report,
)

data = "data/images"
arch = "resnet18"
mlp = False
views = "rotate"
cosine = False
size = 224
lr = 0.03
momentum = 0.9
weight_decay = 1e-4
lr_steps = []  # epochs at which lr falls tenfold; [] is cosine decay if `cosine`, else [120, 160]
low_dim = 128  # the size of the embeddings
key_momentum = 0.999
temperature = 0.2
negatives = 16
clusters = [20, 25, 30]
warmup = 100
bn_groups = 2
mask_duplicates = True
mask_same_image = True
mask_same_class = True
log_quality = False
svm_costs = [0.5]

batchsize = 8  # views, so 4 pairs
epoch = 200
best = "epoch", "max"  # the last epoch: losses before and after warm-up are not comparable
cuda_graph = True

folders = ImageFolders(data, classes_from="pre_train")
images, labelled = folders.split("train", labelled=False), folders.split("pre_train")
labelled_set = CenterCrops(labelled, size)
val_set = CenterCrops(folders.split("test", optional=True), size)
dataset = LabelledWarmUp(images, labelled, warmup, views, size), val_set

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
    mask_same_class=mask_same_class,
    log_quality=log_quality,
)
optimizer = torch.optim.SGD(
    model.encoder_q.parameters(), lr=lr, momentum=momentum, weight_decay=weight_decay
)

steps = Steps(lr_steps or [120, 160], "epoch")
curve = Cosine(epoch, "epoch") if cosine and not lr_steps else steps
extension = [
    (Schedule(curve), (1, "epoch")),
    QueueReport(),
    ClusterRefresh(CenterCrops(images, size), clusters, warmup, batchsize=64),
    KNNMonitor(labelled_set, batchsize=64),
]

test_set = CenterCrops(folders.split("test"), size)
cluster_report = ClusterReport(CenterCrops(images, size), clusters)
predict = cluster_report.predict


def evaluate(run):
    scores = {}
    if len(val_set) or not clusters:
        scores = svm_report(run, labelled=labelled_set, tested=test_set, costs=svm_costs)
    return scores | (cluster_report.evaluate(run) if clusters else {})
