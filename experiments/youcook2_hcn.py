"""HCN on YouCook2: a sentence for each event of a cooking video. See docs/captioning.md."""

from pathlib import Path

import torch

from extensions import Schedule, Snapshot
from ignite_tasks import captioning

# The files are relative to `data`, unless they are absolute.
data = "data/youcook2"
train_file = "youcookii_annotations_trainval.json"
val_file = "youcookii_annotations_trainval.json"
references = []  # the files to score against; default: val_file
video_features = "features"
audio_features = "audio_features"
words = ""  # a file of timed words, for transcripts
in_memory = False
skip_missing = False
seq_len = 80  # the most frames of an event, and tokens of a caption or transcript
long_events = "subsample"  # the published code's "truncate" reads only the first seq_len frames

architecture = "uni_tricoder"
modality = "v"  # the published HCN uses "vt", but the official files have no transcripts
context = "seg_frame"
context_len = 10
context_mode = 3
min_freq = 1
width = 512
heads = 8
hidden = 128
layers = 1
dropout = 0.4
smoothing = 0.4

batchsize = 64
epoch = 30
warm_up = 10
lr = 1e-4
lr_decay = 0.1  # the factor on lr after the warm-up
keep_every = 5  # epochs between the snapshots that are never deleted
beam = 1
length_penalty = 1.0
tious = [0.3, 0.5, 0.7, 0.9]
events = None  # for predict: [[start, end], ...] or an annotation file

precision = "bf16"
cuda_graph = True
pad_to = 40  # few shapes, so that CUDA graphs cover every batch
find_unused_parameters = True  # modes 0 to 2 skip some layers
best = "val/meteor", "max"

root = Path(data)
timed_words = root / words if words else None
train_events = captioning.Annotations(root / train_file, "training", timed_words)
val_events = captioning.Annotations(root / val_file, "validation", timed_words)
vocabulary = captioning.Vocabulary(train_events, min_freq)
sources = captioning.Sources(
    modality,
    vocabulary,
    root / video_features,
    root / audio_features,
    seq_len=seq_len,
    long_events=long_events,
)

network = captioning.build_network(
    architecture,
    sources.sizes,
    len(vocabulary),
    context,
    context_len,
    width=width,
    heads=heads,
    hidden=hidden,
    layers=layers,
    dropout=dropout,
)
model = captioning.Captioner(network, smoothing)
optimizer = torch.optim.Adam(model.parameters(), lr=lr, betas=(0.9, 0.98), fused=True)

recipe = captioning.Recipe(epoch, warm_up, lr_decay, keep_every)
dataset = train_set, val_set = [
    captioning.CaptionDataset(
        annotations,
        sources,
        network.layout,
        mode=context_mode,
        warm_up=recipe.warm_up,
        in_memory=in_memory,
        skip_missing=skip_missing,
        pad_to=pad_to if torch.cuda.device_count() else 1,
    )
    for annotations in (train_events, val_events)
]

search = captioning.Search(beam, length_penalty, max_tokens=seq_len - 1)
reference_paths = [root / file for file in references or []]
evaluator = captioning.CaptionEvaluator(val_set, search, reference_paths, tious=tious)
extension = [
    Schedule(recipe.rate),
    (evaluator, recipe.evaluates),
    captioning.ScoreRecord(),
    Snapshot(milestones=recipe.keeps),
]
evaluate = evaluator.evaluate
predict = captioning.EventCaptions(val_set, search, events, captioning.open_run)
