import pytest
import torch
from support import build_sine_tensor, fill_for_checks
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.peers import transformers as reference_transformers
from ignite_tasks.core.errors import UserError
from ignite_tasks.temporal import Motionformer, Shape, TimeLoss, TimeSformer, XViT
from ignite_tasks.temporal.loss import compute_debias_loss, shuffle_clip_frames
from ignite_tasks.temporal.model_summary import summarize_network
from ignite_tasks.temporal.vit import Attention, DropPath

TINY = Shape(width=16, depth=2, heads=2)
SMALL = Shape(frames=4, size=16, patch=8, width=16, depth=2, heads=2)
BACKBONES = [TimeSformer, Motionformer, XViT]


def count_parameters(module):
    return sum(parameter.numel() for parameter in module.parameters())


def build_small_batch():
    torch.manual_seed(0)
    return torch.randn(3, 3, 4, 16, 16), torch.tensor([0, 4, 2]), torch.randint(9, (3, 3, 4))


def count_macs(function):
    with FlopCounterMode(display=False) as counter:
        function()
    return counter.get_total_flops() // 2


@pytest.mark.parametrize(
    ("backbone", "parameters", "expected"),
    [
        (TimeSformer, 26_470, [-1.34374, -0.08549, -0.09759, 0.24800]),
        (Motionformer, 25_590, [0.33395, -0.05561, -0.16558, -0.20186]),
        (XViT, 27_238, [-0.41618, -0.12883, 0.25754, 0.34735]),
    ],
)
def test_tiny_models_give_the_published_codes_outputs(backbone, parameters, expected):
    network = fill_for_checks(TimeLoss(backbone(5, TINY)).network.double().eval())
    logits, patches = network.classify_clips(build_sine_tensor((1, 8, 3, 224, 224)).transpose(1, 2))
    order, flow = network.compute_order_logits(patches), network.compute_flow_logits(patches)
    actual = [*logits[0, :2].tolist(), order[0, 7, 0].item(), flow[0, 6, 195, 0].item()]
    assert count_parameters(network) == parameters
    assert actual == pytest.approx(expected, abs=1e-5)


def test_motionformer_with_projected_values():
    network = fill_for_checks(Motionformer(5, TINY, legacy_values=False).double().eval())
    logits = network(build_sine_tensor((1, 8, 3, 224, 224)).transpose(1, 2))
    assert logits[0, :2].tolist() == pytest.approx([0.25675, -0.21106], abs=1e-5)


@pytest.mark.parametrize(
    ("backbone", "parameters"),
    [(TimeSformer, 123_769_535), (Motionformer, 110_167_487), (XViT, 95_994_047)],
)
def test_full_size_parameters_and_outputs(backbone, parameters):
    with torch.device("meta"):
        network = backbone(174).eval()
        assert count_parameters(network) == parameters - 2_376_977
        assert count_parameters(TimeLoss(network)) == parameters
        logits, patches = network.classify_clips(torch.empty(2, 3, 8, 224, 224))
    outputs = logits, network.compute_order_logits(patches), network.compute_flow_logits(patches)
    assert [result.shape for result in outputs] == [(2, 174), (2, 8, 8), (2, 7, 196, 9)]


def test_multiply_accumulates_per_view():
    with torch.device("meta"):
        clip = torch.empty(1, 3, 8, 224, 224)
        timesformer, xvit = TimeSformer(174).eval(), XViT(174).eval()
        motionformer = Motionformer(174, legacy_values=False).eval()
    reference = count_macs(lambda: reference_transformers.classify_clips(timesformer, clip))
    assert reference / 1e9 == pytest.approx(195.83, abs=0.005)
    joined_projections = 12 * (8 * 196 - 768) * 768**2
    assert count_macs(lambda: timesformer(clip)) == pytest.approx(
        reference - joined_projections, rel=1e-4
    )
    elementwise_stage = 12 * 2 * 8 * 196 * 8 * 768  # the counter sees only matrix products
    total = count_macs(lambda: motionformer(clip)) + elementwise_stage
    assert total / 1e9 == pytest.approx(369.36, abs=0.005)
    assert count_macs(lambda: xvit(clip)) / 1e9 == pytest.approx(140.57, abs=0.005)


@pytest.mark.parametrize(
    "build",
    [
        lambda: TimeSformer(5, SMALL, 0.0),
        lambda: Motionformer(5, SMALL, 0.0),
        lambda: Motionformer(5, SMALL, 0.0, legacy_values=False),
        lambda: XViT(5, SMALL, dropout=0.0),
    ],
)
def test_losses_and_gradients_equal_the_plain_forms(build):
    model = fill_for_checks(TimeLoss(build(), order=2, debias=3, flow=0.5))
    batch = build_small_batch()
    torch.manual_seed(1)
    actual = model(*batch)
    torch.manual_seed(1)
    reference = reference_transformers.compute_losses(model.network, *batch)
    reference["loss"] = sum(
        weight * term for weight, term in zip((1, 2, 3, 0.5), reference.values())
    )
    torch.testing.assert_close({name: actual[name] for name in reference}, reference)
    gradients = (
        torch.autograd.grad(result["loss"], [*model.parameters()]) for result in (actual, reference)
    )
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_stochastic_depth_acts_per_position_and_per_frame():
    network, clips = fill_for_checks(TimeSformer(5, SMALL, 0.5)), build_small_batch()[0]
    outputs = []
    for classify_clips in (TimeSformer.classify_clips, reference_transformers.classify_clips):
        torch.manual_seed(1)
        outputs.append(classify_clips(network, clips))
    torch.testing.assert_close(*outputs)
    assert not torch.allclose(outputs[0][0], network.eval()(clips))
    assert [block.drop_path.rate for block in network.blocks] == [0, 0.5]


def test_stochastic_depth_keeps_the_mean():
    torch.manual_seed(0)
    rows = DropPath(0.2)(torch.ones(5000, 2))
    assert rows.unique(dim=0).tolist() == [[0, 0], [1.25, 1.25]]
    assert rows.mean() == pytest.approx(1, abs=0.03)


def test_attention_in_bfloat16_equals_the_fused_kernel():
    torch.manual_seed(0)
    attention, inputs = Attention(SMALL), torch.randn(3, 2, 9, 16).bfloat16()
    expected = attention.compute_attention(*inputs.float())
    torch.testing.assert_close(
        attention.compute_attention(*inputs).float(), expected, atol=0.03, rtol=0
    )


def test_positions_that_share_an_attention_call_stay_apart():
    block, patches = (
        fill_for_checks(TimeSformer(5, TINY)).blocks[0],
        build_sine_tensor((2, 196, 8, 16)),
    )
    assert block.double().positions_per_tile == 14
    torch.testing.assert_close(
        block.compute_temporal_branch(patches, 14), block.compute_temporal_branch(patches, 1)
    )


def test_loss_check_values():
    network = TimeSformer(3, SMALL)
    network.head.weight.data.zero_()
    network.head.bias.data = torch.tensor([2.0, 1, 0])
    values = TimeLoss(network, flow=0)(build_small_batch()[0], torch.zeros(3, dtype=torch.long))
    assert values["class_loss"].item() == pytest.approx(0.6076, abs=1e-4)
    assert values["debias_loss"].item() == pytest.approx(1.4076, abs=1e-4)
    assert compute_debias_loss(torch.zeros(1, 3)).exp().item() == pytest.approx(3)


def test_a_batch_shares_one_permutation():
    torch.manual_seed(0)
    orders = shuffle_clip_frames(torch.arange(8).view(1, 1, 8, 1, 1).expand(4, 3, 8, 1, 1)).reshape(
        -1, 8
    )
    (order,) = orders.unique(dim=0).tolist()
    assert order != sorted(order) == list(range(8))


@pytest.mark.parametrize("backbone", BACKBONES)
def test_weights_of_zero_and_evaluation_cost_nothing(backbone):
    clips, labels, flow = build_small_batch()
    network = backbone(5, SMALL)
    parameters, cost = count_parameters(network), count_macs(lambda: network(clips))
    baseline = TimeLoss(network, 0, 0, 0)
    assert count_parameters(baseline) == parameters
    assert count_macs(lambda: baseline(clips, labels)) == cost
    full = TimeLoss(network)
    assert count_macs(lambda: full(clips, labels, flow)) > 1.9 * cost
    assert count_macs(lambda: full.eval()(clips, labels)) == cost


@pytest.mark.parametrize("backbone", BACKBONES)
def test_clips_do_not_interact_and_every_parameter_learns(backbone):
    model, batch = fill_for_checks(TimeLoss(backbone(5, SMALL))), build_small_batch()
    model(*batch)["loss"].backward()
    assert [name for name, p in model.named_parameters() if p.grad is None] == []
    network = model.network.eval()
    torch.testing.assert_close(network(batch[0]), torch.cat([network(c[None]) for c in batch[0]]))


@pytest.mark.slow
@pytest.mark.parametrize("backbone", BACKBONES)
def test_training_compiles_as_one_graph(backbone):
    model, batch = fill_for_checks(TimeLoss(backbone(5, SMALL))), build_small_batch()
    losses = []
    for variant in (model, torch.compile(model, fullgraph=True, backend="aot_eager")):
        torch.manual_seed(0)
        losses.append(variant(*batch)["loss"])
    torch.testing.assert_close(*losses)


def test_initial_values():
    torch.manual_seed(0)
    shape = Shape(width=64, depth=1, heads=2)
    state, xvit = TimeLoss(TimeSformer(5, shape)).network.state_dict(), XViT(5, shape)
    for key, value in state.items():
        if key == "time_embed" or "temporal_fc" in key or key.endswith("bias"):
            assert not value.any() or key == "patch_embed.proj.bias", key
        elif value.ndim > 1 and key != "patch_embed.proj.weight":
            assert value.std() == pytest.approx(0.02, rel=0.25), key
    assert not xvit.consensus.cls_token.any()
    assert not xvit.base_model.temp_embed.any()
    assert xvit.consensus.mlp_head[1].weight.std().item() == pytest.approx(
        (3 * 64) ** -0.5, rel=0.05
    )


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: Shape(size=100), "size=100 must be a multiple of patch=16"),
        (lambda: TimeLoss(XViT(5, SMALL), loss_function="mse"), "cross_entropy, bce"),
        (
            lambda: TimeLoss(XViT(5, SMALL)).eval()(build_small_batch()[0], torch.eye(3, 5)),
            "require loss_function='bce'",
        ),
        (lambda: Shape(frames=0), "got frames=0"),
        (lambda: TimeLoss(XViT(5, SMALL), order=-1), "got order=-1"),
        (lambda: TimeLoss(XViT(5, Shape(1, 16, 8, 16, 1, 2))), "requires frames >= 2"),
        (lambda: TimeLoss(XViT(5, SMALL))(*build_small_batch()[:2]), "needs flow labels"),
        (lambda: XViT(5, SMALL)(build_small_batch()[0].transpose(1, 2)), "B x 3 x 4 x 16 x 16"),
    ],
)
def test_invalid_arguments_are_reported(invalid_call, message):
    with pytest.raises(UserError, match=message):
        invalid_call()


@pytest.mark.parametrize("multi_hot", [False, True])
def test_binary_cross_entropy(multi_hot):
    network, (clips, labels, _) = fill_for_checks(TimeSformer(5, SMALL)), build_small_batch()
    targets = torch.eye(5)[labels]
    if multi_hot:
        targets[:, 1] = 1
    loss = TimeLoss(network, loss_function="bce").eval()(clips, targets if multi_hot else labels)
    probabilities, smoothed = network(clips).sigmoid(), 0.8 * targets + 0.2 / 5
    expected = -(smoothed * probabilities.log() + (1 - smoothed) * (1 - probabilities).log())
    torch.testing.assert_close(loss["loss"], expected.mean())
    assert ("accuracy" in loss) != multi_hot


def test_a_custom_loss_function_replaces_the_class_loss():
    model = TimeLoss(XViT(5, SMALL), loss_function=lambda logits, labels: labels.sum())
    assert model(*build_small_batch())["class_loss"] == 6


@pytest.mark.parametrize("backbone", BACKBONES)
def test_the_summary_adds_up_and_changes_nothing(backbone):
    network = TimeLoss(backbone(5, SMALL)).network
    rng_state = torch.get_rng_state()
    rows = summarize_network(network)
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert network.training
    assert all(parameter.requires_grad for parameter in network.parameters())
    total = rows.pop("total")
    assert tuple(map(sum, zip(*rows.values()))) == total
    assert total[0] == count_parameters(network)


def test_the_summary_has_the_published_cost_of_xvit():
    with torch.device("meta"):
        network = XViT(174)
    assert summarize_network(network)["total"][1] / 2e9 == pytest.approx(140.57, abs=0.005)
