"""Word splitting for text in any script."""

import itertools
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence

_NON_LATIN_LETTER = re.compile(
    r"[^\W\d_\x00-\u036f\u1d00-\u1eff\u2000-\u2c7f\ua720-\ua7ff\ufb00-\ufb06]"
)
# Scripts without spaces between words: Thai, Lao, Tibetan, Myanmar, Khmer, Chinese and Japanese.
_UNSPACED_CHARACTER = re.compile(
    r"[\u0e00-\u109f\u1780-\u17ff\u3001-\u312f\u31f0-\u31ff\u3400-\u9fff\uf900-\ufaff"
    r"\uff01-\uff9f\U00020000-\U000323af]"
)
_ENGLISH_WORD = re.compile(r"\b(?:the|and|with|into|of)\b", re.IGNORECASE)
MAX_FOREIGN_SENTENCE_RATIO = 0.1


def is_english(sentences: Sequence[str]) -> bool:
    """Whether at most a tenth of `sentences` have non-ASCII letters and no common English word."""
    foreign_count = sum(
        _count_letters(sentence)[1] > 0 and not _ENGLISH_WORD.search(sentence)
        for sentence in sentences
    )
    return foreign_count <= MAX_FOREIGN_SENTENCE_RATIO * len(sentences)


def remove_stray_non_ascii(sentence: str) -> str:
    """Replace non-ASCII characters with spaces, unless most letters of `sentence` are non-ASCII."""
    ascii_count, other_count = _count_letters(sentence)
    return sentence if other_count > ascii_count else re.sub(r"[^\x00-\x7f]", " ", sentence)


def _count_letters(text: str) -> tuple[int, int]:
    """Return the number of ASCII letters and the number of other letters."""
    letters = [character for character in text if character.isalpha()]
    ascii_count = sum(map(str.isascii, letters))
    return ascii_count, len(letters) - ascii_count


def split_unspaced(word: str) -> list[str]:
    """Make each character of an unspaced script a token, together with its combining marks."""
    if not _UNSPACED_CHARACTER.search(word):
        return [word]
    tokens = [word[0]]
    for character in word[1:]:
        is_boundary = _UNSPACED_CHARACTER.match(character) or _is_unspaced_token(tokens[-1])
        if is_boundary and not _is_mark(character):
            tokens.append(character)
        else:
            tokens[-1] += character
    return tokens


def join_tokens(tokens: Sequence[str]) -> str:
    """Join tokens with spaces, except next to a character of an unspaced script."""
    return "".join(tokens[:1]) + "".join(
        token if _is_unspaced_token(previous) or _is_unspaced_token(token) else f" {token}"
        for previous, token in itertools.pairwise(tokens)
    )


def _is_unspaced_token(token: str) -> bool:
    return bool(_UNSPACED_CHARACTER.match(token)) and all(map(_is_mark, token[1:]))


def _is_mark(character: str) -> bool:
    return unicodedata.category(character).startswith("M")


def tokenize_by_script(text: str, tokenize_latin: Callable[[str], Iterable[str]]) -> list[str]:
    """Apply `tokenize_latin` to Latin text, and split other words at their punctuation.

    English tokenizers break a word at each combining mark, such as a Devanagari vowel sign.
    """
    if not _NON_LATIN_LETTER.search(text):
        return list(tokenize_latin(text))
    tokens: list[str] = []
    words = [token for word in text.split() for token in split_unspaced(word)]
    for is_ascii, group in itertools.groupby(words, str.isascii):
        phrase = " ".join(group)
        tokens += tokenize_latin(phrase) if is_ascii else _remove_punctuation(phrase).split()
    return tokens


def _remove_punctuation(text: str) -> str:
    return "".join(" " if unicodedata.category(char).startswith("P") else char for char in text)
