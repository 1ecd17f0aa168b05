"""Foolbox's attacks on the MNIST net, with the steps and constants of ours."""

import foolbox
import torch

from benchmarks.timing import DEVICE, ON_GPU
from ignite_tasks import lipschitz

ATTACKS = {
    "deepfool": foolbox.attacks.L2DeepFoolAttack(steps=50, overshoot=0.02),
    "cw_100_1": foolbox.attacks.L2CarliniWagnerAttack(binary_search_steps=9, steps=100),
}


def run_attack(data: str, weights: str, name: str, count: int) -> None:
    model = lipschitz.LipschitzClassifier(lipschitz.small_net(), (1, 28, 28))
    model.load_state_dict(torch.load(weights))
    network = foolbox.PyTorchModel(model.network.eval().requires_grad_(False), (0, 1), DEVICE)
    pixels, labels = (tensor[:count].to(DEVICE) for tensor in lipschitz.mnist(data)[1].tensors)
    batch_size = 1000 if ON_GPU else 100
    for images, targets in zip((pixels / 255).split(batch_size), labels.split(batch_size)):
        print(ATTACKS[name](network, images, targets, epsilons=None)[2].float().mean())
