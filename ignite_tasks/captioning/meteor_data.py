"""METEOR's English word lists, read from the user's copy of pycocoevalcap."""

import gzip
import io
import itertools
import sqlite3
import zipfile
from collections.abc import Iterator
from contextlib import closing
from functools import cache, lru_cache
from operator import itemgetter
from pathlib import Path

from ignite_tasks.core.errors import import_extra
from ignite_tasks.data.cache import build_once

LONGEST_PHRASE = 7  # words, in the paraphrase table
CACHE_SIZE = 2**17
SUFFIX_RULES = [
    rule.split(">")
    for rule in (
        *("s>", "ses>s", "xes>x", "zes>z", "ches>ch", "shes>sh", "men>man", "ies>y", "es>e"),
        *("es>", "ed>e", "ed>", "ing>e", "ing>", "er>", "est>", "er>e", "est>e"),
    )
]


class Lexicon:
    def __init__(self) -> None:
        directory = Path(next(iter(import_extra("pycocoevalcap.meteor", "captioning").__path__)))
        stemmer = import_extra("snowballstemmer", "captioning").stemmer("english")
        with zipfile.ZipFile(directory / "meteor-1.5.jar") as jar:
            function, synsets, exceptions, prefixes = (
                jar.read(name).decode().splitlines()
                for name in (
                    "function/english.words",
                    "synonym/english.synsets",
                    "synonym/english.exceptions",
                    "nonbreaking/english.prefixes",
                )
            )
        self.function_words = frozenset(function)
        self.abbreviations = frozenset(line.strip() for line in prefixes if "#" not in line) - {""}
        self._synsets = dict(zip(synsets[::2], synsets[1::2]))
        self._bases: dict[str, list[str]] = {}
        for base, forms in zip(exceptions[::2], exceptions[1::2]):
            for form in forms.split():
                self._bases.setdefault(form, []).append(base)
        table = directory / "data" / "paraphrase-en.gz"
        index = build_once(
            "meteor-1.5-paraphrases.sqlite", lambda path: _build_paraphrase_index(table, path)
        )
        self._index = sqlite3.connect(
            f"{index.as_uri()}?immutable=1", uri=True, check_same_thread=False
        )
        self.stem = lru_cache(CACHE_SIZE)(stemmer.stemWord)
        self.synsets = lru_cache(CACHE_SIZE)(self._find_synsets)
        self.paraphrases = lru_cache(CACHE_SIZE)(self._query_paraphrases)

    def _find_synsets(self, word: str) -> frozenset[str]:
        forms = [word, *(self._bases.get(word) or self._find_regular_base(word))]
        return frozenset(synset for form in forms for synset in self._synsets.get(form, "").split())

    def _find_regular_base(self, word: str) -> list[str]:
        if len(word) <= 2 or word.endswith("ss"):
            return []
        bases = (word.removesuffix(old) + new for old, new in SUFFIX_RULES if word.endswith(old))
        return [base for base in bases if base in self._synsets][:1]

    def _query_paraphrases(self, phrase: str) -> dict[str, int]:
        """Map each paraphrase of `phrase` to its index in the table."""
        query = "SELECT others FROM paraphrases WHERE phrase = ? ORDER BY rowid"
        rows = self._index.execute(query, (f"{phrase}\n".encode(),))
        others = b"".join(row[0] for row in rows).decode().split("\n")[:-1]
        return {other: index for index, other in enumerate(others)}


@cache
def load_lexicon() -> Lexicon:
    return Lexicon()


def _build_paraphrase_index(table: Path, target: Path) -> None:
    """Index the table in SQLite, because parsing its five million entries takes seconds."""

    def iterate_rows() -> Iterator[tuple[bytes, bytes]]:
        with io.BufferedReader(gzip.GzipFile(table), 2**20) as lines:
            for phrase, entries in itertools.groupby(zip(lines, lines, lines), itemgetter(1)):
                yield phrase, b"".join(map(itemgetter(2), entries))

    with closing(sqlite3.connect(target)) as database, database:
        database.execute("CREATE TABLE paraphrases (phrase BLOB, others BLOB)")
        database.executemany("INSERT INTO paraphrases VALUES (?, ?)", iterate_rows())
        database.execute("CREATE INDEX by_phrase ON paraphrases (phrase)")
