"""WideResNet-16-4 on SVHN as a Parseval network. Only the last layer has weight decay."""

from svhn_default import *

mode = ["parseval"]
beta = 1e-4
hook = [WeightDecay(weight_decay, network[-1].parameters())]
extension = [*extension, lipschitz.ParsevalProjection(beta)]
