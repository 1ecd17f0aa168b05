"""METEOR 1.5 for English (Denkowski and Lavie, 2014), as the COCO scorer's jar computes it."""

import re
from collections.abc import Sequence
from functools import lru_cache

from ignite_tasks.captioning.meteor_alignment import Words, align_words
from ignite_tasks.captioning.meteor_data import load_lexicon
from ignite_tasks.captioning.scripts import tokenize_by_script

ALPHA, BETA, GAMMA, CONTENT_WEIGHT = 0.85, 0.2, 0.6, 0.75
STAGE_WEIGHTS = (1.0, 0.6, 0.8, 0.6)

# The jar's 23 counts. All but the chunks are pairs, of the candidate and then the reference.
Statistics = Sequence[int]
LENGTH, FUNCTION_WORDS, STAGES, CHUNKS, MATCHED = 0, 2, 4, 20, 21

_LETTER = r"[^\W\d_]"
_SPACING = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"([^\w\s.',-]|_|\.{2,}|(?<!\d),|,(?!\d))", r" \1 "),
        (r"--", "-"),
        (r"([\w.])-(\w)", r"\1 \2"),
        (rf"(?<!{_LETTER})(?!(?<=\d)'s)'|'(?!{_LETTER})", " ' "),
        (r"(?<=\w)'", " '"),
    )
]


def compute_meteor(candidates: Sequence[str], references: Sequence[Sequence[str]]) -> float:
    """Score a corpus of PTB-tokenized text from its pooled counts, not as a sentence mean."""
    pooled = [0] * (MATCHED + 2)
    for candidate, candidate_references in zip(candidates, references, strict=True):
        counts = list(select_best_statistics(candidate, candidate_references))
        if _is_one_full_chunk(counts):
            counts[CHUNKS] = 0
        pooled = [total + count for total, count in zip(pooled, counts)]
    return score_statistics(pooled)


def select_best_statistics(candidate: str, references: Sequence[str]) -> Statistics:
    return max(
        (_compute_statistics(candidate, reference) for reference in references),
        key=score_statistics,
    )


def score_statistics(counts: Statistics) -> float:
    if not counts[MATCHED]:
        return 0.0
    precision, recall = _compute_match_ratio(counts, 0), _compute_match_ratio(counts, 1)
    mean = precision * recall / (ALPHA * precision + (1 - ALPHA) * recall)
    if _is_one_full_chunk(counts):
        return mean
    fragmentation = counts[CHUNKS] / ((counts[MATCHED] + counts[MATCHED + 1]) / 2)
    return mean * (1 - GAMMA * fragmentation**BETA)


def _compute_match_ratio(counts: Statistics, side: int) -> float:
    def sum_weighted_counts(content: int, function: int) -> float:
        return CONTENT_WEIGHT * content + (1 - CONTENT_WEIGHT) * function

    stages = counts[STAGES + side : CHUNKS : 2]
    matched = sum(
        w * sum_weighted_counts(*pair) for w, *pair in zip(STAGE_WEIGHTS, stages[::2], stages[1::2])
    )
    function = counts[FUNCTION_WORDS + side]
    return matched / sum_weighted_counts(counts[LENGTH + side] - function, function)


def _is_one_full_chunk(counts: Statistics) -> bool:
    return counts[CHUNKS] == 1 and counts[MATCHED:] == counts[LENGTH : LENGTH + 2]


@lru_cache(2**16)
def _compute_statistics(candidate: str, reference: str) -> Statistics:
    sentences = _normalize_words(candidate), _normalize_words(reference)
    matches, chunks = align_words(*sentences)
    counts = [0] * (MATCHED + 2)
    counts[CHUNKS] = chunks
    for side, words in enumerate(sentences):
        is_function = [word in load_lexicon().function_words for word in words]
        counts[LENGTH + side], counts[FUNCTION_WORDS + side] = len(words), sum(is_function)
        for match in matches:
            for index in match.reference if side else match.candidate:
                counts[STAGES + 4 * match.stage + 2 * is_function[index] + side] += 1
                counts[MATCHED + side] += 1
    return tuple(counts)


def _normalize_words(text: str) -> Words:
    return tuple(tokenize_by_script(text, _normalize_latin))


def _normalize_latin(text: str) -> list[str]:
    for pattern, replacement in _SPACING:
        text = pattern.sub(replacement, text)
    words, result = text.split(), []
    for word, following in zip(words, [*words[1:], ""]):
        body = word[:-1]
        if not word.endswith(".") or not body.strip("."):
            result.append(word)
        elif "." in body and any(map(str.isalpha, body)):
            result.append(word.replace(".", ""))
        elif body in load_lexicon().abbreviations or following[:1].isalpha():
            result.append(word)
        else:
            result += [body, "."]
    return result
