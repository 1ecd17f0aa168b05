"""Captions that are not in English."""

import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ignite_tasks.captioning import Annotations, Event, Vocabulary, score, score_dense
from ignite_tasks.captioning.scripts import split_unspaced
from ignite_tasks.data import learned

SENTENCE_PAIRS = {
    "russian": ("повар режет лук на доске", "масло греется в большой сковороде"),
    "greek": ("ο μάγειρας κόβει ένα κρεμμύδι", "το λάδι ζεσταίνεται στο τηγάνι"),  # noqa: RUF001
    "arabic": ("الطباخ يقطع البصل على اللوح", "يسخن الزيت في مقلاة كبيرة"),
    "hindi": ("रसोइया तख्ते पर प्याज काटता", "तेल बड़ी कड़ाही में उबला"),
    "korean": ("요리사가 도마 위에서 양파를 썬다", "기름이 큰 냄비에서 천천히 끓는다"),
    "chinese": ("厨师切洋葱", "把油倒进锅"),
    "japanese": ("たまねぎを切る", "フライパン加熱"),
    "thai": ("พ่อครัวหั่นหอม", "ใส่ซุปไก่"),
    "vietnamese": ("má bà cá tôi", "mà bá cà tới"),  # they differ only in their diacritics
}


def score_one_event(candidate, reference, other_references=()):
    references = [Event(0, 1, reference), *(Event(5, 6, text) for text in other_references)]
    return score_dense({"v": [Event(0, 1, candidate)]}, [{"v": references}])


def build_vocabulary(directory, *sentences):
    entry = {"duration": 1, "timestamps": [[0, 1]] * len(sentences), "sentences": sentences}
    (directory / "events.json").write_text(json.dumps({"v": entry}))
    return Vocabulary(Annotations(directory / "events.json"))


@pytest.mark.parametrize("language", SENTENCE_PAIRS)
def test_a_correct_caption_scores_1_and_an_unrelated_one_0(language):
    sentence, unrelated = SENTENCE_PAIRS[language]
    for candidate, expected in ((sentence, 1), (unrelated, 0)):
        for scores in (score_one_event(candidate, sentence), score([candidate], [[sentence]])):
            actual = [scores[name] for name in ("bleu4", "meteor", "rouge_l")]
            assert actual == pytest.approx([expected] * 3, abs=1e-6)


@pytest.mark.parametrize(
    ("candidate", "reference"),
    [
        ("厨师切洋。", "厨师切洋葱片。"),
        ("रसोइया तख्ते पर प्याज।", "रसोइया तख्ते पर प्याज काटता है।"),
        ("«Повар режет лук на»", "повар режет лук на большой доске."),
    ],
)
def test_four_of_six_tokens_score_as_in_english(candidate, reference):
    scores, recall = score_one_event(candidate, reference), 4 / 6
    assert scores["bleu4"] == pytest.approx(math.exp(1 - 6 / 4))
    assert scores["rouge_l"] == pytest.approx(2.44 * recall / (recall + 1.44))
    assert scores["meteor"] == pytest.approx(recall / (0.85 + 0.15 * recall) * (1 - 0.6 / 4**0.2))


def test_english_loses_its_non_ascii_characters_as_published():
    actual = score_one_event("he sautés the onions", "he sautés the red onions")
    assert actual == score_one_event("he saut s the onions", "he saut s the red onions")
    assert actual != score_one_event("he sautes the onions", "he sautes the red onions")


def test_a_non_latin_caption_among_english_ones_is_scored():
    sentence = SENTENCE_PAIRS["russian"][0]
    assert score_one_event(sentence, sentence, ["add the oil"] * 20)["rouge_l"] == 1


@pytest.mark.parametrize("language", SENTENCE_PAIRS)
def test_the_vocabulary_round_trips_a_caption(tmp_path, language):
    sentence = SENTENCE_PAIRS[language][0]
    vocabulary = build_vocabulary(tmp_path, sentence)
    ids = vocabulary.encode_text(sentence)[1:-1]
    assert len(ids) >= 4
    assert vocabulary.decode_ids(ids) == sentence.capitalize()


def test_latin_words_stay_whole_within_unspaced_text():
    assert split_unspaced("用iphone拍2张") == ["用", "iphone", "拍", "2", "张"]


def test_a_stored_vocabulary_keeps_its_whole_words(tmp_path, monkeypatch):
    monkeypatch.setattr(learned.Learned, "value", ["<unk>", "<s>", "</s>", "<pad>", "洋葱", "切"])
    assert build_vocabulary(tmp_path, "unused").encode_text("切 洋葱") == [1, 5, 4, 2]


@given(st.text(min_size=1, max_size=20))
def test_splitting_loses_no_character(word):
    assert "".join(split_unspaced(word)) == word
