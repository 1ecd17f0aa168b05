import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from benchmarks.peers import hcn as reference
from ignite_tasks.captioning import Captioner, Search, build_network
from ignite_tasks.captioning.captioner import compute_smoothed_loss
from ignite_tasks.captioning.sources import SIDES, Sample, collate_sources
from ignite_tasks.captioning.vocabulary import END, PAD, START
from ignite_tasks.core.errors import UserError

SIZES = {"v": ("video", 1024), "t": ("text", 2000), "a": ("audio", 512)}
WORDS = 12


def count_parameters(module):
    return sum(parameter.numel() for parameter in module.parameters())


def build_full_network(architecture, modality):
    with torch.device("meta"):
        return build_network(architecture, dict(SIZES[letter] for letter in modality), 2000)


def build_small_network(architecture="uni_tricoder", seed=0, words=WORDS, **options):
    torch.manual_seed(seed)
    shape = {"width": 8, "heads": 2, "hidden": 16} | options
    return build_network(architecture, {"video": 6, "text": WORDS}, words, **shape).eval()


def generate_samples(network, size, mode, seed=0):
    rng = np.random.default_rng(seed)

    def generate_frames(low=1):
        return rng.standard_normal((rng.integers(low, 10), 6), np.float32)

    return [
        Sample(
            {"video": generate_frames(), "text": rng.integers(WORDS, size=rng.integers(2, 7))},
            generate_frames(low=0) if network.layout.prefix else None,
            [{"video": generate_frames()} for _ in SIDES[mode]],
        )
        for _ in range(size)
    ]


@pytest.mark.parametrize(
    "architecture, modality, expected",
    [
        ("uni_tricoder", "vt", 44_239_392),
        ("uni_tricoder", "v", 43_215_392),
        ("uni_tricoder", "va", 43_478_048),
        ("uni_tricoder", "a", 42_953_248),
        ("base", "vt", 41_611_808),
        ("base", "v", 32_051_616),
    ],
)
def test_parameter_counts(architecture, modality, expected):
    assert count_parameters(build_full_network(architecture, modality)) == expected


def test_parameter_counts_of_the_blocks():
    net = build_full_network("uni_tricoder", "v")
    blocks = net.encoder, net.cross, net.decoder.layers, net.gate, net.mix_event, net.decoder.head
    expected = [8_536_192, 8_536_192, 16_938_624, 1_574_400, 525_312, 5_028_000]
    assert list(map(count_parameters, blocks)) == expected


def test_loss_check_value():
    logits = torch.arange(24.0).sin().view(3, 8)
    loss, tokens = compute_smoothed_loss(logits.log_softmax(1), torch.tensor([5, 2, 3]), 0.4)
    assert (loss.item(), tokens.item()) == (pytest.approx(1.3299, abs=1e-4), 2)


@pytest.mark.parametrize("mode, total", [*enumerate([-100.3949, -100.7419, -102.4315, -97.4227])])
@torch.no_grad()
def test_forward_check_values(mode, total):
    def build_sine_matrix(rows, columns):
        return 0.5 * torch.outer(torch.arange(rows) + 1.0, torch.arange(columns) + 2.0).sin()

    network = build_small_network()
    for layer in network.modules():
        if isinstance(layer, nn.Linear | nn.Embedding):
            layer.weight.copy_(build_sine_matrix(*layer.weight.shape))
        if isinstance(layer, nn.Linear):
            layer.bias.copy_(0.1 * torch.arange(len(layer.bias)).cos())
    frames = build_sine_matrix(20, 6).numpy()
    neighbours = {1: {"video": frames[4:10]}, 2: {"video": frames[14:]}}
    event = {"video": frames[10:14], "text": np.array([1, 5, 6, 2])}
    sample = Sample(event, frames[:10], [neighbours[side] for side in SIDES[mode]])
    output = network(*collate_sources([sample], network.layout), torch.tensor([[1, 7, 8]]), mode)
    assert output.sum().item() == pytest.approx(total, abs=2e-4)


@pytest.mark.parametrize("mode, layers", [*itertools.product(SIDES, (1, 2))])
def test_folded_attention_has_the_plain_loss_and_gradients(mode, layers):
    network = build_small_network(dropout=0.0, layers=layers).train()
    caption = torch.tensor([[1, 7, 8, 2], [1, 5, 2, PAD], [1, 2, PAD, PAD]])
    batch = *collate_sources(generate_samples(network, 3, mode), network.layout), caption, mode
    losses = Captioner(network)(*batch)["loss"][0], reference.compute_loss(network, *batch)
    actual, expected = (
        torch.autograd.grad(x, network.parameters(), allow_unused=True) for x in losses
    )
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(actual, expected)
    assert all(gradient is not None for gradient in actual) == (mode == 3)


def test_mode_3_uses_independent_dropout_for_each_event_copy():
    network, recorded_inputs = build_small_network().train(), []
    network.gate.register_forward_pre_hook(
        lambda _, inputs: recorded_inputs.extend(inputs[1].chunk(2))
    )
    network.mix_event.register_forward_pre_hook(lambda _, inputs: recorded_inputs.append(inputs[1]))
    network.encode_event(*collate_sources(generate_samples(network, 2, 3), network.layout), 3)
    assert len(recorded_inputs) == 3
    assert not any(torch.equal(*pair) for pair in itertools.combinations(recorded_inputs, 2))


@settings(max_examples=20)
@given(st.sampled_from([*SIDES, "base"]), st.sampled_from([1, 3]), st.integers(0, 999))
def test_captions_depend_on_neither_batch_nor_padding(mode, beam, seed):
    network, mode = (
        (build_small_network("base", seed), 0)
        if mode == "base"
        else (build_small_network(seed=seed), mode)
    )
    samples, search = generate_samples(network, 4, mode, seed), Search(beam, max_tokens=8)
    batch = collate_sources(samples, network.layout, multiple=16)
    for streams in (batch[0], *batch[1]):
        streams["video"][0][~streams["video"][1]] = 3.0
    single_batches = [collate_sources([sample], network.layout) for sample in samples]
    assert search(network, *batch, mode) == [
        search(network, *single_batch, mode)[0] for single_batch in single_batches
    ]
    words = torch.tensor([[1, 7, 8]])
    torch.testing.assert_close(
        network(*batch, words.expand(4, -1), mode),
        torch.cat([network(*single_batch, words, mode) for single_batch in single_batches]),
    )


def test_cached_decoding_equals_uncached():
    lengths = set()
    for seed in range(8):
        network = build_small_network(seed=seed, layers=1 + seed % 2)
        network.decoder.head[-1].bias.data[END] += 0.1 * seed
        batch = collate_sources(generate_samples(network, 6, 3, seed), network.layout)
        captions = Search()(network, *batch, 3)
        assert captions == reference.decode_greedily(network, *batch, 3, max_tokens=79)
        lengths |= set(map(len, captions))
    assert max(lengths) == 79
    assert len(lengths) > 3


@pytest.mark.parametrize("seed, penalty", [*itertools.product(range(3), (0.0, 1.0))])
@torch.no_grad()
def test_a_wide_beam_finds_what_exhaustive_search_finds(seed, penalty):
    network, words = build_small_network(seed=seed, words=6), (0, 4, 5)
    batch = collate_sources(generate_samples(network, 1, 3, seed), network.layout)
    ended = [[*prefix, END] for n in range(3) for prefix in itertools.product(words, repeat=n)]

    def score_tokens(tokens):
        output = network(*batch, torch.tensor([[START, *tokens[:-1]]]), 3)[0]
        return output[range(len(tokens)), tokens].sum() / len(tokens) ** penalty

    best = max(ended + list(map(list, itertools.product(words, repeat=3))), key=score_tokens)
    assert Search(40, penalty, 3)(network, *batch, 3) == [[w for w in best if w != END]]


def test_seg_caption_is_refused():
    with pytest.raises(UserError, match="seg_frame, frame or None"):
        build_small_network(context="seg_caption")
