"""A slim GloRe network learns in which direction a texture drifts. It runs offline on a CPU.

Any video directory works in place of the generated clips: --set data=DIRECTORY
"""

import torch

from extensions import Cosine, Evaluator, PreciseBN, Schedule, WarmUp
from ignite_tasks import Classifier
from ignite_tasks.glore import GloReResNet
from ignite_tasks.video import clip_datasets, evaluate_views, motion_clips

data = motion_clips()
# How `data` is read, where its files do not show it. See docs/video-data.md.
train_path = None
val_path = None
test_path = None
class_names = None
column_map = None
label_type = "class"
group_pattern = None
allow_changed_split = False

fps = None
frames = 8
stride = 3
crop = 32
width = 16
lr = 0.003
weight_decay = 0.01
precise_bn = 4  # batches
test_clips = 3

batchsize = 16
epoch = 8

# A mirror would turn "left" into "right".
train_set, val_set = dataset = clip_datasets(
    data,
    fps=fps,
    frames=frames,
    stride=stride,
    crop=crop,
    flip=False,
    train_path=train_path,
    val_path=val_path,
    test_path=test_path,
    class_names=class_names,
    column_map=column_map,
    label_type=label_type,
    group_pattern=group_pattern,
    allow_changed_split=allow_changed_split,
)
model = Classifier(GloReResNet(len(train_set.classes), blocks=(1, 1), width=width, dropout=0.1))
optimizer = torch.optim.AdamW(model.parameters(), lr=lr, weight_decay=weight_decay, fused=True)

extension = [
    Schedule(WarmUp(1, "epoch", start=0.1, then=Cosine(epoch, "epoch"))),
    PreciseBN(precise_bn),
]
if val_set.metrics:
    extension.append(Evaluator(metrics=val_set.metrics))


def evaluate(run):
    return evaluate_views(run, val_set.with_views(test_clips))
