"""A tiny TimeSformer learns with the TIME losses which way a texture drifts. Needs no download."""

import torch

from extensions import Schedule
from ignite_tasks.temporal import (
    SegmentClips,
    Shape,
    TimeLoss,
    TimeSformer,
    build_optimizer,
    lr_curve,
)
from ignite_tasks.video import VideoFolder, evaluate_views, motion_clips

data = motion_clips()
# How `data` is read, where its files do not show it. See docs/video-data.md.
train_path = None
val_path = None
test_path = None
class_names = None
column_map = None
group_pattern = None
allow_changed_split = False

order_weight = 1.0
debias_weight = 1.0
flow_weight = 1.0

batchsize = 16
epoch = 24
lr = 1e-3
shuffle_frames = False

shape = Shape(frames=8, size=16, patch=8, width=64, depth=2, heads=4)
folder = VideoFolder(
    data,
    train_path=train_path,
    val_path=val_path,
    test_path=test_path,
    class_names=class_names,
    column_map=column_map,
    group_pattern=group_pattern,
    allow_changed_split=allow_changed_split,
)
clips = {"frames": shape.frames, "crop": shape.size, "test_short_side": 32}
flow_patch = shape.patch if flow_weight else None
train_set = SegmentClips(folder, "train", train_short_side=(32, 40), flow_patch=flow_patch, **clips)
val_set = SegmentClips(folder, "val", **clips)
dataset = train_set, val_set

network = TimeSformer(len(folder.classes), shape, drop_path=0.0)
model = TimeLoss(network, order_weight, debias_weight, flow_weight)

# The recipe's small weights and zero time embedding suit a pretrained ViT. From scratch they
# tell horizontal from vertical, but are slow to tell left from right.
for layer in model.modules():
    if isinstance(layer, torch.nn.Linear):
        layer.reset_parameters()
ramp = torch.outer(torch.linspace(-0.5, 0.5, shape.frames), torch.randn(shape.width))
network.time_embed.data.copy_(ramp)

optimizer = build_optimizer(model, "adamw", lr, weight_decay=0.05)
extension = [Schedule(lr_curve("steps", epoch, [20], warmup_epochs=2.5))]


def evaluate(run):
    return evaluate_views(run, val_set.for_test(crops=3, shuffle_frames=shuffle_frames), "sum")
