import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import SHARED, needs_shared

from ignite_tasks.captioning import Annotations, score, score_dense
from ignite_tasks.captioning.events import Event
from ignite_tasks.captioning.meteor import score_statistics, select_best_statistics
from ignite_tasks.captioning.metrics import score_ptb
from ignite_tasks.captioning.ptb import tokenize_ptb
from ignite_tasks.core.errors import UserError

COCO_NAMES = {"bleu4": "Bleu_4", "meteor": "METEOR", "rouge_l": "ROUGE_L", "cider": "CIDEr"}
WORDS = st.sampled_from(["add", "adds", "the", "a", "oil", "pan", "big", "large", "cut", "slice"])
SENTENCES = st.lists(WORDS, min_size=1, max_size=9).map(" ".join)


@pytest.fixture(scope="module")
def coco_scores():
    return json.loads((SHARED / "captions/coco_reference_scores.json").read_text())


def build_approximation(expected):
    return pytest.approx({ours: expected[name] for ours, name in COCO_NAMES.items()}, abs=1e-9)


@needs_shared
@pytest.mark.parametrize("scorer, suffix", [(score, ""), (score_ptb, "_ptb")])
def test_micro_scores_equal_the_coco_scorers(coco_scores, scorer, suffix):
    columns = (
        [item[name + suffix] for item in coco_scores["items"]]
        for name in ("candidate", "references")
    )
    assert scorer(*columns) == build_approximation(coco_scores["corpus"])


@needs_shared
def test_each_item_has_the_jars_tokens_and_counts(coco_scores):
    for item in coco_scores["items"]:
        assert tokenize_ptb(item["candidate"]) == item["candidate_ptb"]
        assert list(map(tokenize_ptb, item["references"])) == item["references_ptb"]
        counts = select_best_statistics(item["candidate_ptb"], item["references_ptb"])
        assert list(counts) == item["meteor_stats"]
        assert score_statistics(counts) == pytest.approx(item["scores"]["METEOR"], abs=1e-9)


@needs_shared
def test_dense_scores_equal_hcns_evaluator(coco_scores):
    expected = coco_scores["dense"]["activitynet"]
    predictions, references = (
        {
            v: timeline.events
            for v, timeline in Annotations(SHARED / "captions" / expected[n]).videos.items()
        }
        for n in ("predictions", "references")
    )
    assert score_dense(predictions, [references]) == build_approximation(expected["average"])


@pytest.mark.parametrize(
    "raw, tokens",
    [
        ("He cannot, and won't.", "he can not and wo n't"),
        ("Mr. Smith's dogs' toys cost $3.50!", "mr. smith 's dogs toys cost $ 3.50"),
        ('A "t-shirt" (red) and/or 1/2 cup...', "a t-shirt -lrb- red -rrb- and/or 1/2 cup"),
        ("salt&pepper at 3:30 -- it’s 1,000 ", "salt & pepper at 3:30 it 's 1,000"),
    ],
)
def test_tokens(raw, tokens):
    assert tokenize_ptb(raw) == tokens


def test_candidate_and_reference_are_not_swapped():
    scores = score(["Fry red onions slowly."], [["fry red onions slowly today outside"]])
    assert scores["bleu4"] == pytest.approx(math.exp(1 - 6 / 4))
    recall = 4 / 6
    assert scores["rouge_l"] == pytest.approx(2.44 * recall / (recall + 1.44))
    assert scores["meteor"] == pytest.approx(recall / (0.85 + 0.15 * recall) * (1 - 0.6 / 4**0.2))


def test_dense_protocol_pairs_by_overlap_and_averages_over_reference_videos():
    matching, unrelated = "add oil to the pan", "stir"
    references = [
        {"a": [Event(0, 10, matching)], "unpredicted": [Event(0, 1, matching)]},
        {"a": [Event(0, 6, unrelated)]},
    ]
    predictions = {"a": [Event(0, 10, matching)], "unknown": [Event(0, 1, matching)]}
    # The second file's event overlaps by 0.6: a second pair at two of the four thresholds.
    assert score_dense(predictions, references)["rouge_l"] == pytest.approx((0.5 + 1) / 2 / 2)
    assert score_dense({"a": [Event(20, 30, matching)]}, references)["meteor"] == 0


@given(st.lists(st.tuples(SENTENCES, SENTENCES), min_size=1, max_size=4))
def test_scores_are_bounded_and_ignore_the_order_of_items(pairs):
    candidates, references = [c for c, _ in pairs], [[r] for _, r in pairs]
    scores = score(candidates, references)
    assert all(0 <= scores[name] <= 1 for name in ("bleu4", "meteor", "rouge_l"))
    assert score(candidates[::-1], references[::-1]) == pytest.approx(scores)
    assert score(candidates, [[c] for c in candidates])["meteor"] == pytest.approx(1)


@given(st.text(max_size=30), st.text(max_size=30))
def test_any_text_can_be_scored(candidate, reference):
    assert all(map(math.isfinite, score([candidate], [[reference]]).values()))


@pytest.mark.parametrize(
    "candidates, references", [([], []), (["a"], ["a"]), (["a"], [[]]), ("a", [["a"]]), (["a"], [])]
)
def test_misshapen_arguments_are_refused(candidates, references):
    with pytest.raises(UserError, match="list"):
        score(candidates, references)
