"""Fine-tunes torchvision's R(2+1)D-18: the clip datasets feed any video model."""

import torch
from torchvision.models.video import r2plus1d_18

from extensions import Cosine, Evaluator, Schedule, WarmUp
from ignite_tasks import Classifier
from ignite_tasks.glore import parameter_groups
from ignite_tasks.video import clip_datasets, evaluate_views

data = "data/ucf101"
weights = "https://download.pytorch.org/models/r2plus1d_18-91a641e6.pth"

# How `data` is read, where its files do not show it. See docs/video-data.md.
train_path = None
val_path = None
test_path = None
class_names = None
column_map = None
label_type = "class"
group_pattern = None
allow_changed_split = False

# The input that those weights were trained on.
fps = None
frames = 16
stride = 2
crop = 112
train_short_side = (128, 160)
test_short_side = 128
flip = True
mean = (0.43216 * 255, 0.394666 * 255, 0.37645 * 255)
scale = (1 / 0.22803 / 255, 1 / 0.22145 / 255, 1 / 0.216989 / 255)
clips = 5  # per video, in `evaluate`

batchsize = 32
epoch = 20
lr = 0.01
lr_multipliers = {"fc.*": 1.0, "*": 0.1}
momentum = 0.9
weight_decay = 1e-4
warmup = 100  # updates
warmup_start = 0.1

precision = "bf16"
compile = True
cuda_graph = True

train_set, val_set = dataset = clip_datasets(
    data,
    frames=frames,
    stride=stride,
    fps=fps,
    crop=crop,
    train_short_side=train_short_side,
    test_short_side=test_short_side,
    flip=flip,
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

network = r2plus1d_18(num_classes=len(train_set.classes))
model = Classifier(network.to(memory_format=torch.channels_last_3d), topk=5)
optimizer = torch.optim.SGD(
    parameter_groups(network, lr, weight_decay, lr_multipliers), momentum=momentum
)
extension = [Schedule(WarmUp(warmup, "iteration", warmup_start, then=Cosine(epoch, "epoch")))]
if val_set.metrics:
    extension.append(Evaluator(metrics=val_set.metrics))


def evaluate(run):
    return evaluate_views(run, val_set.with_views(clips))
