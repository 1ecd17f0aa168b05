"""A small HCN on generated cooking steps. It needs no download and no GPU."""

import torch

from extensions import Schedule
from ignite_tasks import captioning

shuffle_features = False  # a control: the features then are unrelated to their captions
architecture = "uni_tricoder"
context = "seg_frame"
context_mode = 3
beam = 1
events = None  # for predict: [[start, end], ...] or an annotation file

batchsize = 32
epoch = 8
warm_up = 5
lr = 3e-3
find_unused_parameters = True  # modes 0 to 2 skip some layers
best = "val/meteor", "max"

root = captioning.cooking_steps()
features = root / ("shuffled" if shuffle_features else "features")
train_events = captioning.Annotations(root / "annotations.json", "training")
val_events = captioning.Annotations(root / "annotations.json", "validation")
vocabulary = captioning.Vocabulary(train_events)
sources = captioning.Sources("v", vocabulary, features)

network = captioning.build_network(
    architecture, sources.sizes, len(vocabulary), context, 2, width=48, heads=2, dropout=0.1
)
model = captioning.Captioner(network, smoothing=0.1)
optimizer = torch.optim.Adam(model.parameters(), lr=lr, betas=(0.9, 0.98))

recipe = captioning.Recipe(epoch, warm_up)
dataset = train_set, val_set = [
    captioning.CaptionDataset(
        annotations,
        sources,
        network.layout,
        mode=context_mode,
        warm_up=recipe.warm_up,
        in_memory=True,
    )
    for annotations in (train_events, val_events)
]

search = captioning.Search(beam)
evaluator = captioning.CaptionEvaluator(val_set, search)
extension = [Schedule(recipe.rate), (evaluator, recipe.evaluates), captioning.ScoreRecord()]
evaluate = evaluator.evaluate
predict = captioning.EventCaptions(val_set, search, events)
