"""HCN's training and decoding against the spec written plainly, and scoring against COCO's."""

import random
import shutil

import torch

from benchmarks.commands import time_our_update, time_peer_update
from benchmarks.inputs import YOUCOOK2_FILE, Inputs, write_caption_dataset
from benchmarks.peers import coco, hcn
from benchmarks.timing import ON_GPU, Row, time_call
from ignite_tasks.captioning import Annotations, Search, score_dense
from ignite_tasks.captioning.meteor_data import load_lexicon

BATCHSIZES, CLOCK, VIDEOS = ((64,), (200, 200), 4000) if ON_GPU else ((4, 16), (4, 4), 40)
DECODED_EVENTS = 32
TOKENS = 20  # an untrained model emits no end token, so decoding needs a fixed length
FIXED_ORDER = """
import itertools

def order(epoch, batchsize, rng):
    rows = torch.arange({updates} * batchsize).view(-1, batchsize) % len(train_set)
    pairs = zip(rows.tolist(), itertools.cycle({modes}))
    return [[(index, mode) for index in row] for row, mode in pairs]

train_set.order = order
"""


def run_suite(inputs: Inputs):
    directory, data = inputs.directory, write_caption_dataset(inputs.directory / "data", VIDEOS)
    for batchsize in BATCHSIZES:
        for name, modes in (("modes 0 to 3", [0, 1, 2, 3]), ("mode 3", [3])):
            common_settings = {"data": data, "batchsize": batchsize}
            extra_source = FIXED_ORDER.format(
                updates=2 * sum(CLOCK), modes=modes
            )  # the peer's batches
            yield Row(
                f"Update in {name}, batch {batchsize}",
                time_peer_update(
                    directory, "steps.train_float32_hcn", CLOCK, modes=modes, **common_settings
                ),
                time_our_update(directory, "youcook2_hcn", extra_source, CLOCK, **common_settings),
                "3x" * ON_GPU,
            )
    yield from _measure_decoding(*hcn.build_network_and_dataset(data))
    if shutil.which("java"):
        yield from _measure_scoring(inputs.captions or data / YOUCOOK2_FILE)
    else:
        yield "Scoring is not timed, since its peer needs Java."


def _measure_decoding(network: torch.nn.Module, dataset):
    event, neighbours, _, mode = dataset.collate([dataset[i] for i in range(DECODED_EVENTS)])
    our_time, our_result = time_call(
        Search(max_tokens=TOKENS), network.eval(), event, neighbours, mode
    )
    peer_time, peer_result = time_call(
        hcn.decode_greedily, network, event, neighbours, mode, TOKENS
    )
    yield Row(
        f"Decoding {TOKENS} tokens for {DECODED_EVENTS} events, CPU", peer_time, our_time, "3x"
    )
    equal_count = sum(a == b for a, b in zip(our_result, peer_result))
    yield f"Equal captions: {equal_count} of {DECODED_EVENTS}."


def _measure_scoring(path):
    """Score each event with a randomly chosen reference sentence as its prediction."""
    references = {video: timeline.events for video, timeline in Annotations(path).videos.items()}
    sentences = [event.sentence for events in references.values() for event in events]
    rng = random.Random()  # unseeded, so that repeats miss METEOR's alignment cache
    predictions = {
        video: [event._replace(sentence=rng.choice(sentences)) for event in events]
        for video, events in references.items()
    }
    load_lexicon()  # builds the paraphrase index, once for the machine
    load_lexicon.cache_clear()
    starts = time_call(coco.start_meteor), time_call(load_lexicon)
    our_time, our_result = time_call(score_dense, predictions, [references])
    peer_time, peer_result = time_call(
        coco.score_dense_with_coco, predictions, references, starts[0][1]
    )
    yield Row(
        f"Scoring {len(sentences):,} events",
        peer_time + starts[0][0],
        our_time + starts[1][0],
        "3x",
    )
    yield Row("The same once METEOR's tables are loaded", peer_time, our_time)
    difference = max(abs(our_result[name] - peer_result[name]) for name in our_result)
    yield f"Largest difference in a score: {difference:.1g}."
