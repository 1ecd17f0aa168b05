"""TimeSformer with the TIME losses on Something-Something v2. See docs/temporal.md."""

from extensions import Schedule
from ignite_tasks.temporal import (
    ConfusionEvaluator,
    ModelSummary,
    RandAugment,
    SegmentClips,
    Shape,
    TimeLoss,
    build_network,
    build_optimizer,
    lr_curve,
)
from ignite_tasks.video import VideoFolder, evaluate_views

data = "data/ssv2"
weights = "google/vit-base-patch16-224"

# How `data` is read, where its files do not show it. See docs/video-data.md.
train_path = None
val_path = None
test_path = None
class_names = None
column_map = None
label_type = "class"  # "multilabel" requires loss_function = "bce"
group_pattern = None
allow_changed_split = False

backbone = "timesformer"
frames = 8
size = 224
patch = 16
width = 768
depth = 12
heads = 12
drop_path = 0.1
legacy_values = True  # Motionformer only: the published runs' unprojected values

order_weight = 1.0
debias_weight = 1.0
flow_weight = 1.0
flow_floor = 0.1  # pixels; 0 gives the published labels, in which noise counts as motion
loss_function = "cross_entropy"  # or "bce"
smoothing = 0.2
rand_augment = 0.5  # the probability that a clip is augmented

batchsize = 64
micro_batchsize = 8  # the most clips that one GPU processes at a time
epoch = 35
method = "adamw"
lr = 1e-4
weight_decay = 0.05
lr_policy = "steps"
lr_steps = [20, 30]
lr_end = 0.0  # of the cosine, as a fraction of lr
warmup_epochs = 0.0
warmup_start = 0.01  # as a fraction of lr

precision = "bf16"
compile = True
cuda_graph = True

model_summary = True  # parameter and FLOP counts
confusion_plot = False  # at each validation

test_clips = 1
test_crops = 3
test_pool = "sum"
shuffle_frames = False
class_groups = None

folder = VideoFolder(
    data,
    train_path=train_path,
    val_path=val_path,
    test_path=test_path,
    class_names=class_names,
    column_map=column_map,
    label_type=label_type,
    group_pattern=group_pattern,
    allow_changed_split=allow_changed_split,
)
train_set = SegmentClips(
    folder,
    "train",
    frames=frames,
    crop=size,
    rand_augment=RandAugment(rand_augment),
    flow_patch=patch if flow_weight else None,
    flow_floor=flow_floor,
)
val_set = SegmentClips(folder, "val", frames=frames, crop=size)
dataset = train_set, val_set

shape = Shape(frames, size, patch, width, depth, heads)
network = build_network(backbone, len(folder.classes), shape, drop_path, legacy_values)
model = TimeLoss(network, order_weight, debias_weight, flow_weight, smoothing, loss_function)
optimizer = build_optimizer(model, method, lr, weight_decay)
extension = [Schedule(lr_curve(lr_policy, epoch, lr_steps, lr_end, warmup_epochs, warmup_start))]
if model_summary:
    extension.append(ModelSummary())
if confusion_plot:
    extension.append(ConfusionEvaluator(folder.classes))


def evaluate(run):
    views = val_set.for_test(test_clips, test_crops, shuffle_frames)
    return evaluate_views(run, views, test_pool, class_groups)
