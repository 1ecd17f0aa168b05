import copy
import math
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import cross_entropy, normalize

from extensions.cluster_refresh import Clustering
from ignite_tasks.core.errors import UserError
from ignite_tasks.pcl import PCL, QueueReport, SmallConvNet, losses
from ignite_tasks.pcl.quality import compute_quality_term, compute_ssim
from ignite_tasks.pcl.shuffled_bn import encode_shuffled, group_batch_norm

QUERIES = torch.tensor([[0.6, 0.8], [0.0, 1.0]])
KEYS = torch.tensor([[0.8, 0.6], [0.6, 0.8]])
PROTOTYPES = torch.tensor([[1.0, 0], [0, 1], [-1, 0], [0, -1]])
PHI = torch.tensor([0.143025, 0.174659, 0.241158, 0.241158])

approx = partial(pytest.approx, abs=1e-5)


def build_model(**options):
    return PCL(SmallConvNet(width=2), **{"dimensions": 2, "negatives": 4} | options)


def build_clustered_model(assignments, **options):
    model = build_model(**options)
    model.queue.copy_(PROTOTYPES.T)
    model.reserve_clusters([4], len(assignments))
    model.set_clusters([Clustering(torch.tensor(assignments), PROTOTYPES, PHI)])
    return model


@pytest.mark.parametrize(
    "arch, mlp, backbone, total, entries",
    [
        ("resnet18", False, 11_176_512, 11_242_176, 246),
        ("resnet18", True, 11_176_512, 11_504_832, 250),
        ("resnet50", False, 23_508_032, 23_770_304, 642),
        ("resnet50", True, 23_508_032, 27_966_656, 646),
    ],
)
def test_published_sizes(arch, mlp, backbone, total, entries):
    with torch.device("meta"):
        model = PCL(arch, mlp=mlp)
    sizes = {name: p.numel() for name, p in model.encoder_q.named_parameters()}
    assert sum(sizes.values()) == total
    assert sum(size for name, size in sizes.items() if not name.startswith("fc.")) == backbone
    state = model.state_dict()
    assert len(state.keys() - {"queue_indices"}) == entries
    assert state["queue"].shape == (128, 16384)
    assert state["queue_ptr"].shape == (1,)
    assert ("encoder_k.fc.2.bias" if mlp else "encoder_k.fc.bias") in state


@pytest.mark.parametrize(
    "arch, width",
    [("mobilenet_v3_small", 1024), ("squeezenet1_1", 512), ("vit_b_32", 768), ("googlenet", 1024)],
)
def test_other_torchvision_backbones(arch, width):
    with torch.device("meta"):
        model, images = PCL(arch, mlp=True), torch.empty(2, 3, 224, 224)
        assert model.features(images).shape == (2, width)
        assert model.embed(images).shape == (2, 128)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"arch": "resnet5O"}, "resnet50"),
        ({"negatives": 0}, "negatives"),
        ({"temperature": 0}, "temperature=0"),
        ({"dimensions": 0}, "dimensions=0"),
        ({"key_momentum": 2}, "key_momentum=2"),
    ],
)
def test_bad_settings(options, message):
    with pytest.raises(UserError, match=message):
        PCL(**options)


def test_key_encoder_follows_parameters_only():
    model = build_model()
    torch.testing.assert_close(model.encoder_q.state_dict(), model.encoder_k.state_dict())
    for query, key in zip(
        model.encoder_q.state_dict().values(), model.encoder_k.state_dict().values()
    ):
        query.fill_(1), key.fill_(0)
    for _ in range(1000):
        model.update_key_encoder()
    assert model.encoder_k.fc.bias[0].item() == approx(0.632305)
    assert not model.encoder_k.layers[1].running_mean.any()


def test_loss_check_values():
    values = build_clustered_model([0, 1]).compute_losses(QUERIES, KEYS, torch.arange(2))
    assert values["instance_loss"].item() == approx(0.901275)
    assert values["proto_loss"][0].item() == approx(0.455751)
    assert values["loss"].item() == approx(1.357025)
    assert values["accuracy"] == 0.5
    assert values["proto_accuracy"][0] == 0.5


@pytest.mark.parametrize("mask, expected", [(True, 0.263118), (False, 0.841402)])
def test_two_images_of_one_cluster(mask, expected):
    values = build_clustered_model([1, 1], mask_duplicates=mask).compute_losses(
        QUERIES, KEYS, torch.arange(2)
    )
    assert values["proto_loss"][0].item() == approx(expected)


def test_clusterings_are_averaged():
    model = build_model()
    model.reserve_clusters([4, 4], 2)
    model.set_clusters([Clustering(torch.tensor(row), PROTOTYPES, PHI) for row in ([0, 1], [1, 1])])
    loss = model.compute_losses(QUERIES, KEYS, torch.arange(2))["proto_loss"][0]
    assert loss.item() == approx((0.455751 + 0.263118) / 2)


def test_images_without_a_cluster_add_nothing():
    queries = QUERIES.clone().requires_grad_()
    values = build_clustered_model([-1, -1]).compute_losses(queries, KEYS, torch.arange(2))
    values["loss"].backward()
    assert values["loss"].item() == approx(0.901275)
    assert values["proto_loss"][1] == 0
    assert queries.grad.isfinite().all()
    loss, weight = build_clustered_model([-1, 1]).compute_losses(QUERIES, KEYS, torch.arange(2))[
        "proto_loss"
    ]
    alone = cross_entropy(QUERIES[1] @ PROTOTYPES.T / PHI, torch.tensor(1))
    assert loss.item() == approx(alone.item())
    assert weight == 1


@given(st.lists(st.integers(-1, 9), min_size=1, max_size=15), st.integers(1, 14))
def test_negatives_are_distinct_and_not_positives(positives, count):
    negatives = [
        n
        for n in losses.sample_negative_clusters(torch.tensor(positives), 10, count).tolist()
        if n >= 0
    ]
    available = set(range(10)) - set(positives)
    assert set(negatives) <= available
    assert len(set(negatives)) == len(negatives) == min(count, len(available))


@given(st.lists(st.integers(1, 8), min_size=1, max_size=6))
def test_queue_holds_the_newest_keys(batches):
    model, keys = build_model(negatives=5), torch.arange(2.0 * sum(batches) + 10).view(-1, 2)
    for part in keys.split([5, *batches]):
        model.enqueue_keys(part)
    assert model.queue.T.roll(-int(model.queue_ptr), 0).equal(keys[-5:])


def test_keys_enter_the_queue_after_the_logits():
    model, views = build_model(key_momentum=1.0, bn_groups=1), torch.randn(2, 3, 1, 8, 8)
    queue, keys = model.queue.clone(), normalize(model.encoder_k(views[1]))
    queries = normalize(model.encoder_q(views[0]))
    logits = torch.cat([(queries * keys).sum(1, keepdim=True), queries @ queue], 1) / 0.2
    loss = model(*views, torch.arange(3))["loss"]
    loss.backward()
    assert loss.item() == approx(cross_entropy(logits, torch.zeros(3, dtype=torch.long)).item())
    torch.testing.assert_close(model.queue[:, :3], keys.T)
    assert all(p.grad is None for p in model.encoder_k.parameters())


@pytest.mark.parametrize("mask, columns", [(True, [[1, 3], [0, 2, 3]]), (False, [range(4)] * 2)])
def test_queued_keys_of_the_same_class(mask, columns):
    model = build_model(mask_same_class=mask)
    model.enqueue_keys(PROTOTYPES, torch.tensor([0, 1, 0, 2]))
    rows = [
        torch.cat([k[None], PROTOTYPES[list(c)]]) @ q for q, k, c in zip(QUERIES, KEYS, columns)
    ]
    expected = sum(-(row / 0.2).log_softmax(0)[0].item() for row in rows) / 2
    loss = model.compute_losses(QUERIES, KEYS, torch.arange(2), torch.tensor([0, 1]))["loss"]
    assert loss.item() == approx(expected)


@given(st.integers(0, 1000), st.integers(1, 6), st.integers(1, 12), st.booleans())
def test_queued_keys_of_the_same_image_are_no_negatives(seed, image_count, negatives, mask):
    torch.manual_seed(seed)
    model = build_model(negatives=negatives, mask_same_image=mask)
    history = [(None, key) for key in model.queue.T.clone()]
    for _ in range(4):
        indices = torch.randint(image_count, (3,))
        queries, keys = normalize(torch.randn(2, 3, 2), dim=2)
        expected = 0
        for index, query, key in zip(indices.tolist(), queries, keys):
            others = [k for source, k in history[-negatives:] if source != index or not mask]
            expected -= (torch.stack([key, *others]) @ query / 0.2).log_softmax(0)[0].item() / 3
        assert model.compute_losses(queries, keys, indices)["loss"].item() == approx(expected)
        model.enqueue_keys(keys, indices=indices)
        history += zip(indices.tolist(), keys)


@pytest.mark.parametrize(("image_count", "rank", "line_count"), [(3, 0, 1), (4, 0, 0), (3, 1, 0)])
def test_a_long_queue_is_reported_once(capsys, image_count, rank, line_count):
    trainer = SimpleNamespace(model=build_model(), train_set=range(image_count), rank=rank)
    QueueReport().initialize(trainer)
    assert capsys.readouterr().err.count("negatives=4 exceeds the 3 training") == line_count


def test_only_indices_of_the_training_set_are_queued():
    model, views = build_model(), torch.randn(2, 2, 1, 8, 8)
    model(*views, torch.tensor([5, 6]), torch.tensor([0, 1]))
    model(*views, torch.tensor([7, 8]))
    assert model.queue_indices.tolist() == [-1, -1, 7, 8]
    assert model.queue_labels.tolist() == [0, 1, -1, -1]


def test_a_state_dict_without_image_indices_loads_strictly():
    model, source = build_model(), build_model(mask_same_image=False)
    model.queue_indices.fill_(3)
    model.load_state_dict(source.state_dict())
    assert model.queue.equal(source.queue)
    assert model.queue_indices.tolist() == [-1] * 4


@pytest.mark.parametrize("as_compiled", [False, True])
def test_grouped_batch_norm_is_one_batch_norm_per_device(as_compiled):
    layer, inputs = nn.BatchNorm2d(3), torch.randn(8, 3, 4, 5, requires_grad=True)
    nn.init.normal_(layer.weight), nn.init.normal_(layer.bias)
    devices = [copy.deepcopy(layer) for _ in range(4)]
    expected = torch.cat([device(part) for device, part in zip(devices, inputs.chunk(4))])
    group_batch_norm(layer, 4)
    result = layer.normalize_groups_fused(inputs, 4) if as_compiled else layer(inputs)
    torch.testing.assert_close(result, expected)
    torch.testing.assert_close(layer.state_dict(), devices[0].state_dict())
    gradients = [torch.autograd.grad(output.sin().sum(), inputs) for output in (result, expected)]
    torch.testing.assert_close(*gradients)


def test_keys_are_shuffled_and_restored():
    torch.manual_seed(0)
    encoder_inputs, images = [], torch.arange(16.0)[:, None]
    keys, _, _ = encode_shuffled(lambda x: encoder_inputs.append(x) or 2 * x, images)
    assert keys.equal(2 * images)
    assert not encoder_inputs[0].equal(images)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager_decomp_partition", "inductor"])
def test_the_compiled_step_is_one_graph_and_the_same(backend):
    torch.manual_seed(0)
    model, views = build_clustered_model([0, 1, 1, 3], bn_groups=2), torch.randn(2, 4, 1, 8, 8)
    other, results = copy.deepcopy(model), []
    with torch._inductor.config.patch(fallback_random=True):
        for step in (model, torch.compile(other, backend=backend, fullgraph=True)):
            torch.manual_seed(1)
            results.append(step(*views, torch.arange(4)))
            results[-1]["loss"].backward()
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    gradients = [[p.grad for p in variant.encoder_q.parameters()] for variant in (model, other)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(model.state_dict(), other.state_dict(), atol=1e-4, rtol=1e-4)


def test_quality_of_flat_images():
    dark, light = torch.full((1, 3, 16, 16), 0.5), torch.full((1, 3, 16, 16), 0.51)
    similarity = (2 * 0.5 * 0.51 + 1e-4) / (0.5**2 + 0.51**2 + 1e-4)
    assert compute_ssim(dark, light).item() == pytest.approx(similarity, abs=1e-3)
    images = torch.cat([dark, light])  # 40 dB apart, and each is compared with the other
    assert compute_quality_term(images, images).item() == pytest.approx(
        0.5 + 1 - similarity, abs=1e-3
    )


def test_quality_is_logged_and_not_in_the_loss():
    values = build_clustered_model([0, 1], log_quality=True)(
        *torch.randn(2, 2, 1, 8, 8), torch.arange(2)
    )
    assert 0 < values["quality"][0] < 3
    assert not math.isnan(values["quality"][0])
    assert values["loss"] == values["instance_loss"] + values["proto_loss"][0]
