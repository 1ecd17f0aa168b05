"""Converts between text and token ids."""

from collections import Counter
from collections.abc import Iterable
from functools import cached_property

from ignite_tasks.captioning.annotations import Annotations
from ignite_tasks.captioning.scripts import join_tokens, split_unspaced
from ignite_tasks.data.learned import Learned

SPECIALS = ("<unk>", "<s>", "</s>", "<pad>")
UNKNOWN, START, END, PAD = range(len(SPECIALS))
MAX_WORDS = 78


class Vocabulary:
    """The lower-cased tokens of the training captions. The run stores them.

    A token is a whitespace-separated word or, in a script without spaces, a character.

    Args:
        annotations: The training events.
        min_freq: Tokens that occur fewer times become `<unk>`.
    """

    def __init__(self, annotations: Annotations, min_freq: int = 1) -> None:
        self._words = Learned("vocabulary", lambda: _list_words_by_frequency(annotations, min_freq))

    @property
    def words(self) -> list[str]:
        """The tokens, in the order of their ids."""
        return self._words.value

    def __len__(self) -> int:
        return len(self.words)

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {word: index for index, word in enumerate(self.words) if word not in SPECIALS}

    def split_text(self, text: str) -> list[str]:
        """Split `text` into tokens. A word that is in the vocabulary is never split."""
        return [
            token
            for word in text.lower().split()
            for token in ([word] if word in self._ids else split_unspaced(word))
        ]

    def encode_text(self, text: str, max_words: int = MAX_WORDS) -> list[int]:
        """Return the ids of the first `max_words` tokens of `text`, between START and END."""
        tokens = self.split_text(text)[:max_words]
        return [START, *(self._ids.get(token, UNKNOWN) for token in tokens), END]

    def decode_ids(self, ids: Iterable[int]) -> str:
        """Return the sentence of the token `ids`, with its first letter in upper case."""
        text = join_tokens([self.words[index] for index in ids])
        return text[:1].title() + text[1:]


def _list_words_by_frequency(annotations: Annotations, min_freq: int) -> list[str]:
    events = (event for timeline in annotations.videos.values() for event in timeline.events)
    words = (word for event in events for word in event.sentence.lower().split())
    counts = Counter(token for word in words for token in split_unspaced(word))
    frequent = (token for token in counts if counts[token] >= min_freq and token not in SPECIALS)
    return [*SPECIALS, *sorted(frequent, key=lambda token: (-counts[token], token))]
