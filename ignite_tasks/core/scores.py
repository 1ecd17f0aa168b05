"""The rule for the score of a run that sets no `best`."""

from collections.abc import Container

DEFAULT_SCORES = (("val/main/accuracy", "max"), ("val/main/loss", "min"), ("main/loss", "min"))


def select_default_score(
    logged_keys: Container[str], mode: str | None = None
) -> tuple[str, str] | None:
    """The first default score among `logged_keys`, as its key and its "max" or "min".

    Args:
        logged_keys: The keys to choose from.
        mode: If given, only a score with this direction qualifies.
    """
    candidates = (score for score in DEFAULT_SCORES if mode in (None, score[1]))
    return next((score for score in candidates if score[0] in logged_keys), None)
