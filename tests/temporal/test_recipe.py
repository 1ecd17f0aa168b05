import pytest

from ignite_tasks.core.errors import UserError
from ignite_tasks.core.protocols import Progress
from ignite_tasks.temporal import Shape, build_network, build_optimizer, lr_curve

SMALL = Shape(frames=4, size=16, patch=8, width=16, depth=1, heads=2)


def compute_rates(curve, *epochs):
    return [1e-4 * curve(Progress(epoch=epoch), 64) for epoch in epochs]


def test_both_lr_policies():
    steps = lr_curve("steps", 35, [20, 30])
    assert compute_rates(steps, 0, 19.99, 20, 30) == pytest.approx([1e-4, 1e-4, 1e-5, 1e-6])
    cosine = lr_curve("cosine", 35, warmup_epochs=5)
    assert compute_rates(cosine, 0, 2.5, 17.5, 35) == pytest.approx(
        [1e-6, 4.8024e-5, 5e-5, 0], abs=1e-9
    )
    assert compute_rates(lr_curve("cosine", 35, end=0.1), 35) == pytest.approx([1e-5])


def test_embeddings_decay_and_vectors_do_not():
    network = build_network("timesformer", 5, SMALL, 0.1)
    groups = build_optimizer(network, "adamw", 1e-4, 0.05).param_groups
    decay = {p: group["weight_decay"] for group in groups for p in group["params"]}
    names = "cls_token", "pos_embed", "time_embed", "head.weight", "head.bias", "norm.weight"
    assert [decay[network.get_parameter(name)] for name in names] == [0.05] * 4 + [0, 0]
    assert decay.keys() == set(network.parameters())
    assert groups[0]["amsgrad"]
    assert build_optimizer(network, "sgd", 0.1, 0).defaults["nesterov"]


def test_motionformer_gets_its_mode():
    network = build_network("motionformer", 5, SMALL, 0.2, legacy_values=False)
    assert network.blocks[0].attn.legacy_values is False


def test_invalid_arguments_are_reported():
    with pytest.raises(UserError, match="timesformer, motionformer, xvit"):
        build_network("x-vit", 5, SMALL, 0)
    with pytest.raises(UserError, match="steps, cosine"):
        lr_curve("linear", 35)
    with pytest.raises(UserError, match="got warmup_start=100"):
        lr_curve("cosine", 35, warmup_epochs=5, warmup_start=100)
