"""METEOR 1.5's word alignment between a candidate and a reference."""

from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from operator import itemgetter
from typing import NamedTuple

from ignite_tasks.captioning.meteor_data import LONGEST_PHRASE, load_lexicon

Words = tuple[str, ...]
EXACT, STEM, SYNONYM, PARAPHRASE = range(4)
BEAM = 40
_RANK = itemgetter(0, 1, 2)


class Match(NamedTuple):
    stage: int
    candidate: range
    reference: range


class _Path(NamedTuple):
    cost: int = 0  # the gain, negated so that lower is better throughout
    chunks: int = 0  # the number of closed chunks
    distance: int = 0
    used: int = 0  # a bit mask of the matched candidate words
    free_from: int = 0  # the first unmatched reference index
    chunk_end: int | None = None  # the candidate index at which the open chunk ends
    matches: tuple[Match, ...] = ()


def align_words(candidate: Words, reference: Words) -> tuple[tuple[Match, ...], int]:
    """Return the selected matches and the number of chunks that they form."""
    matches_by_position = _find_matches(candidate, reference)
    all_matches = [match for matches in matches_by_position for match in matches]
    in_candidate = Counter(i for match in all_matches for i in match.candidate)
    in_reference = Counter(j for match in all_matches for j in match.reference)
    paths = [_Path()]
    for position, matches in enumerate(matches_by_position):
        forced = len(matches) == 1 and (
            all(in_candidate[i] == 1 for i in matches[0].candidate)
            and all(in_reference[j] == 1 for j in matches[0].reference)
        )
        branches = [new for path in paths for new in _expand_path(path, position, matches, forced)]
        paths = sorted(branches, key=_RANK)[:BEAM]
    best = min((_skip_word(path, path.distance) for path in paths), key=_RANK)
    return best.matches, best.chunks


def _expand_path(path: _Path, position: int, matches: list[Match], forced: bool) -> Iterator[_Path]:
    if position < path.free_from:
        yield path
        return
    distance = path.distance
    for match in matches:
        stage, candidate_span, reference_span = match
        bits = (1 << candidate_span.stop) - (1 << candidate_span.start)
        if path.used & bits:
            continue
        gain = (
            len(candidate_span) + len(reference_span)
            if stage == EXACT
            else len(candidate_span) // 2 + len(reference_span) // 2
        )
        offset = abs(position - candidate_span.start)
        yield _Path(
            path.cost - gain,
            path.chunks + (path.chunk_end not in (None, candidate_span.start)),
            distance + offset * forced,
            path.used | bits,
            reference_span.stop,
            candidate_span.stop,
            (*path.matches, match),
        )
        # The jar charges an optional match's offset to its later siblings, not to the match.
        distance += offset
    if not forced:
        yield _skip_word(path, distance)


def _skip_word(path: _Path, distance: int) -> _Path:
    chunks = path.chunks + (path.chunk_end is not None)
    return _Path(path.cost, chunks, distance, path.used, path.free_from, None, path.matches)


def _find_matches(candidate: Words, reference: Words) -> list[list[Match]]:
    """Return the matches that start at each reference word, in tie-breaking order."""
    identical = candidate == reference
    stem, synsets = load_lexicon().stem, load_lexicon().synsets
    candidate_entries = [(i, word, stem(word), synsets(word)) for i, word in enumerate(candidate)]
    matches_by_position = []
    for j, word in enumerate(reference):
        root, senses, pairs = stem(word), synsets(word), []
        for i, other, other_root, other_senses in candidate_entries:
            if other == word:
                pairs.append((EXACT, i))
            elif not identical:
                if other_root == root:
                    pairs.append((STEM, i))
                if not senses.isdisjoint(other_senses):
                    pairs.append((SYNONYM, i))
        matches_by_position.append(
            [Match(stage, range(i, i + 1), range(j, j + 1)) for stage, i in sorted(pairs)]
        )
    if not identical:
        for in_reference, in_candidate in _find_paraphrases(reference, candidate):
            matches_by_position[in_reference.start].append(
                Match(PARAPHRASE, in_candidate, in_reference)
            )
        for in_candidate, in_reference in _find_paraphrases(candidate, reference):
            matches_by_position[in_reference.start].append(
                Match(PARAPHRASE, in_candidate, in_reference)
            )
    return matches_by_position


def _find_paraphrases(sentence: Words, other: Words) -> Iterator[tuple[range, range]]:
    spans_by_phrase = _index_phrases(other)[0]
    for span, paraphrases in _index_phrases(sentence)[1]:
        for phrase in sorted(
            paraphrases.keys() & spans_by_phrase.keys(), key=paraphrases.__getitem__
        ):
            for other_span in spans_by_phrase[phrase]:
                yield span, other_span


@lru_cache(1024)
def _index_phrases(
    words: Words,
) -> tuple[dict[str, list[range]], list[tuple[range, dict[str, int]]]]:
    """Return the spans of each phrase in `words`, and the spans that have paraphrases."""
    spans_by_phrase: dict[str, list[range]] = {}
    paraphrased_spans = []
    for start in range(len(words)):
        for stop in range(start + 1, min(start + LONGEST_PHRASE, len(words)) + 1):
            phrase, span = " ".join(words[start:stop]), range(start, stop)
            spans_by_phrase.setdefault(phrase, []).append(span)
            if paraphrases := load_lexicon().paraphrases(phrase):
                paraphrased_spans.append((span, paraphrases))
    return spans_by_phrase, paraphrased_spans
