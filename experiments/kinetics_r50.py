"""GloRe ResNet-50 on Kinetics-400, with the published recipe. See docs/glore.md."""

import torch

from extensions import Evaluator, PreciseBN, Schedule, Steps, UserError, WarmUp
from ignite_tasks import Classifier
from ignite_tasks.glore import parameter_groups, resnet50, resnet101
from ignite_tasks.video import clip_datasets, evaluate_views

data = "data/kinetics400"
# How `data` is read, where its files do not show it. See docs/video-data.md.
train_path = None
val_path = None
test_path = None
class_names = None
column_map = None
label_type = "class"
group_pattern = None
allow_changed_split = False

fps = None  # the frame rate at which the strides count; by default each file's own
frames = 8
stride = 8
val_stride = None  # by default `stride`
crop = 224
train_short_side = (224, 340)
test_short_side = 256
flip = True
color_jitter = (15, 35, 25)  # the largest hue, lightness and saturation offsets
noise = 20.0
mean = (124.0, 117.0, 104.0)
scale = (0.0167, 0.0167, 0.0167)
clips = 10  # per video, in `evaluate`

depth = 50
dropout = 0.5
weights = "https://dl.fbaipublicfiles.com/glore/kinetics/pretrained/resnet50-lite.pth"

seed = 1
batchsize = 64
epoch = 90
lr = 0.05
lr_multipliers = {"*.conv_m2.*": 0.5}
momentum = 0.9
weight_decay = 1e-4
warmup = 1500  # updates
warmup_start = 0.1
lr_steps = [10_800_000, 15_600_000, 20_400_000]  # samples
lr_factor = 0.1
precise_bn = 100  # batches, after each epoch

precision = "bf16"
compile = True
cuda_graph = True
fused_kernels = False  # BN and ReLU inside the convolutions; not measured on a GPU

train_set, val_set = dataset = clip_datasets(
    data,
    frames=frames,
    stride=stride,
    val_stride=val_stride,
    fps=fps,
    crop=crop,
    train_short_side=train_short_side,
    test_short_side=test_short_side,
    flip=flip,
    color_jitter=color_jitter,
    noise=noise,
    mean=mean,
    scale=scale,
    channels_last=True,
    train_path=train_path,
    val_path=val_path,
    test_path=test_path,
    class_names=class_names,
    column_map=column_map,
    label_type=label_type,
    group_pattern=group_pattern,
    allow_changed_split=allow_changed_split,
)

networks = {50: resnet50, 101: resnet101}
if depth not in networks:
    raise UserError(f"`depth` must be 50 or 101, not {depth}.")
model = Classifier(networks[depth](len(train_set.classes), dropout, fused_kernels), topk=5)
optimizer = torch.optim.SGD(
    parameter_groups(model.network, lr, weight_decay, lr_multipliers),
    momentum=momentum,
    nesterov=momentum > 0,
)
extension = [
    Schedule(WarmUp(warmup, "iteration", warmup_start, then=Steps(lr_steps, "sample", lr_factor))),
    (PreciseBN(precise_bn), (1, "epoch")),
]
if val_set.metrics:
    extension.append(Evaluator(metrics=val_set.metrics))


def evaluate(run):
    return evaluate_views(run, val_set.with_views(clips))
