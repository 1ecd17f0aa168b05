"""The COCO scorer's text: lower-cased Penn Treebank tokens, without quotes and punctuation."""

import re
import unicodedata

from ignite_tasks.captioning.scripts import tokenize_by_script

_REPLACED = str.maketrans(
    {"’": "'", "‘": "'", "“": '"', "”": '"', "—": " ", "–": " ", "…": " "}
    | {"½": " 1/2 ", "¼": " 1/4 ", "¾": " 3/4 "}
)
_BRACKETS = {"(": "-lrb-", ")": "-rrb-", "[": "-lsb-", "]": "-rsb-", "{": "-lcb-", "}": "-rcb-"}
_DROPPED = frozenset("'\"`.?!,:;-")
_ABBREVIATIONS = "mr|mrs|ms|dr|prof|st|mt|jr|sr|vs|etc|ft|inc|co|corp|ltd|bros|ave|blvd"
_CLITIC = r"(?:n't|'(?:s|m|d|re|ve|ll))\b"
_LETTER, _ALNUM = r"[^\W\d_]", r"[^\W_]"
_PART = rf"(?:[dlo]'(?={_ALNUM}{{2}}))?{_ALNUM}+"

_SPLIT = re.compile(
    rf"(?<=\w)(?={_CLITIC})|(?<=\bcan)(?=not\b)|(?<=\b(?:gon|wan))(?=na\b)|(?<=\bgot)(?=ta\b)"
    r"|(?<=\b(?:lem|gim))(?=me\b)",
    re.IGNORECASE,
)
_TOKEN = re.compile(
    "|".join(
        [
            r"</?[a-z]+>",
            rf"{_CLITIC}|'n'|'em\b|'\d0s\b|y'(?=all\b)|ma'am\b",
            rf"(?:{_ABBREVIATIONS}|[a-z](?:\.[a-z])*)\.(?!{_LETTER})|no\.(?= ?\d)",
            r"(?-i:[A-Z]+(?:[&+][A-Z]+)+)",
            rf"\d+(?:[.,]\d+)+(?:-{_ALNUM}+)+",
            r"[-+]?\d*(?:[.,:]\d+)+|[-+]\d+",
            rf"{_LETTER}{_ALNUM}*(?:[.!?]{_LETTER}{_ALNUM}*)+(?:-{_ALNUM}+)*",
            rf"{_PART}(?:[-_/]{_PART})*",
            rf"[@#]{_LETTER}\w*",
            r"[?!]+|\.+(?!\d)|-+|\S",
        ]
    ),
    re.IGNORECASE,
)


def tokenize_ptb(sentence: str) -> str:
    """Return the lower-cased tokens of `sentence`, separated by spaces."""
    text = unicodedata.normalize("NFC", sentence).translate(_REPLACED)
    return " ".join(tokenize_by_script(text, _tokenize_latin)).lower()


def _tokenize_latin(text: str) -> list[str]:
    tokens = _TOKEN.findall(_SPLIT.sub(" ", text))
    kept = (token for token in tokens if token not in _DROPPED and token.strip(".-"))
    return [_BRACKETS.get(token, token) for token in kept]
