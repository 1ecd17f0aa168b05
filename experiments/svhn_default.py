"""WideResNet-16-4 on SVHN with weight decay: the base of the other SVHN experiments."""

import torch

from extensions import Schedule, Steps, WeightDecay
from ignite_tasks import lipschitz

data = None  # a directory with {train,extra,test}_32x32.mat; None downloads them
extra = True
lr = 0.01
lr_drops = [80, 120]  # epochs
weight_decay = 5e-4
mode = ["default"]
c = 0.01  # the radius that "lmt" trains for
ramp_epochs = 5.0
pooled_shortcuts = False

method = "fourier"  # how convolutions are certified
radii = [0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0]
attacks = ["deepfool", "cw_100_1"]
attacked = 1000  # test images; None for all
nograd = False

batchsize = 128
epoch = 160
dataset = train_set, test_set = lipschitz.svhn(data, extra)
network = lipschitz.wide_resnet(pooled_shortcuts=pooled_shortcuts)
model = lipschitz.LipschitzClassifier(network, test_set.shape, c, mode)
optimizer = torch.optim.SGD(model.parameters(), lr=lr, momentum=0.9, nesterov=True)
best = ("epoch", "max")  # the last epoch, so that the test set does not select the model
cuda_graph = True

hook = [WeightDecay(weight_decay)] if weight_decay else []
extension = [Schedule(Steps(lr_drops, "epoch")), lipschitz.margin_ramp(model, ramp_epochs)]

evaluate = lipschitz.RobustnessEvaluation(test_set, radii, attacks, attacked, nograd, method)
predict = lipschitz.CertifiedPrediction(test_set.classes, method)
