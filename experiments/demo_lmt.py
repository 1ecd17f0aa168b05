"""Lipschitz-margin training on scikit-learn's digits: offline, in seconds on a CPU."""

import torch

from ignite_tasks import lipschitz

lr = 3e-3
mode = ["lmt", "lmt-fc"]
c = 0.3  # the radius to train for
ramp_epochs = 2.0

method = "fourier"  # how convolutions are certified
radii = [0.1, 0.2, 0.3, 0.5]
attacks = ["deepfool", "cw_100_1"]
attacked = 100  # test images; None for all
nograd = False

batchsize = 50
epoch = 15
dataset = train_set, test_set = lipschitz.digits()
model = lipschitz.LipschitzClassifier(lipschitz.small_net(size=8), test_set.shape, c, mode)
optimizer = torch.optim.Adam(model.parameters(), lr=lr, fused=True)
best = ("epoch", "max")  # the last epoch, so that the test set does not select the model
cuda_graph = True
extension = [lipschitz.margin_ramp(model, ramp_epochs)]

evaluate = lipschitz.RobustnessEvaluation(test_set, radii, attacks, attacked, nograd, method)
predict = lipschitz.CertifiedPrediction(test_set.classes, method)
