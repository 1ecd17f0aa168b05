"""A classifier for your own videos or images, on a pretrained backbone: --set data=DIRECTORY

On a CPU it trains a head on cached features, and on a GPU the backbone too. See docs/finetuning.md.
"""

from extensions import Cosine, DataWaitNote, Evaluator, Schedule, Snapshot, WarmUp
from ignite_tasks import Classifier, finetune

data = ""
backbone = "facebook/dinov2-small"
freeze_backbone = None  # None is True on a CPU and False on a GPU

# How `data` is read, where its files do not show it. See docs/video-data.md.
media = None  # "video" or "image"
train_path = None
val_path = None
test_path = None
class_names = None
column_map = None
label_type = "class"
group_pattern = None
allow_changed_split = False

size = None  # the backbone's own
snippets = 4  # per video
fps = 15.0  # within a snippet
motion = True
flip = True
min_area = 0.6
views = None  # cached per training sample; None takes more for a smaller data set

lr = 0.03
weight_decay = 0.001
backbone_lr = 2e-5
layer_decay = 0.1  # the first block's rate, as a fraction of the last one's
mixup = 0.0
cutmix = 0.0
class_weights = None  # or "balanced"

freeze_backbone = finetune.select_freezing(freeze_backbone)
batchsize = 32 if freeze_backbone else 16
epoch = 5 if freeze_backbone else 10
min_epoch_updates = 200 if freeze_backbone else 50  # a small data set is repeated within an epoch
best = "epoch", "max"  # the last epoch, so that the validation scores select nothing
precision = "fp32" if freeze_backbone else "bf16"
find_unused_parameters = not freeze_backbone  # such as a mask token

source = finetune.open_data(
    data,
    media,
    train_path=train_path,
    val_path=val_path,
    test_path=test_path,
    class_names=class_names,
    column_map=column_map,
    label_type=label_type,
    group_pattern=group_pattern,
    allow_changed_split=allow_changed_split,
)
pretrained = finetune.Backbone(backbone, size)
train_set, val_set = dataset = finetune.build_datasets(
    source, pretrained, snippets, fps, flip, min_area, min_epoch_updates
)
network = finetune.FinetuneNetwork(pretrained, train_set, freeze_backbone, motion)
model = Classifier(network, topk=5, mixup=mixup, cutmix=cutmix, class_weights=class_weights)
optimizer = finetune.build_optimizers(
    network, label_type, lr, weight_decay, backbone_lr, layer_decay
)

views = finetune.select_view_count(views, train_set, network)
extension = [
    finetune.FeatureCache(views),
    Schedule(WarmUp(0.1 * epoch, "epoch", start=0.01, then=Cosine(epoch, "epoch"))),
    Snapshot(keep=1),
    (DataWaitNote(), lambda trainer: not freeze_backbone),  # a head's updates take no time
]
if val_set.metrics:
    extension.append(Evaluator(metrics=val_set.metrics))
