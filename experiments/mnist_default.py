"""The small net on MNIST with plain cross-entropy: the baseline for mnist_lmt.py."""

import torch

from ignite_tasks import lipschitz

data = None  # a directory of IDX files; None downloads `source`
source = "mnist"  # or "fashion-mnist"
lr = 1e-3
mode = ["default"]
c = 1.0  # the radius that "lmt" trains for
adversarial_steps = 0  # of C&W on each training batch

method = "fourier"  # how convolutions are certified
radii = [0.1, 0.2, 0.5, 1.0, 1.5]
attacks = ["deepfool", "cw_100_1"]
attacked = 1000  # test images; None for all
nograd = False

batchsize = 50
epoch = 20
dataset = train_set, test_set = lipschitz.mnist(data, source)
attack = lipschitz.CarliniWagner(adversarial_steps, 1, weight=1.0) if adversarial_steps else None
model = lipschitz.LipschitzClassifier(lipschitz.small_net(), test_set.shape, c, mode, attack)
optimizer = torch.optim.Adam(model.parameters(), lr=lr, fused=True)
best = ("epoch", "max")  # the last epoch, so that the test set does not select the model
cuda_graph = True

evaluate = lipschitz.RobustnessEvaluation(test_set, radii, attacks, attacked, nograd, method)
predict = lipschitz.CertifiedPrediction(test_set.classes, method)
