"""HCN on ActivityNet Captions. The events of val_1 are scored against both annotations."""

from youcook2_hcn import *

data = "data/activitynet"
train_file = "train.json"
val_file = "val_1.json"
references = ["val_1.json", "val_2.json"]
