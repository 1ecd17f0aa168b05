"""WideResNet-16-4 on SVHN with a penalty on each weight matrix's largest singular value."""

from svhn_default import *

weight_decay = 0.0
penalty = 0.01
hook = [*hook, lipschitz.SpectralPenalty(model, penalty)]
