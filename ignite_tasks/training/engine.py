"""Ignite's Engine, for epochs of varying length and for a start in the middle of one."""

from collections.abc import Callable, Iterator
from typing import Any

from ignite.engine import Engine, Events


class TrainingEngine(Engine):
    """Ignite's own stop condition and resume both assume that all epochs are equally long.

    Args:
        update: The process function.
        is_done: The stop condition.
    """

    def __init__(self, update: Callable[[Engine, Any], Any], is_done: Callable[[], bool]) -> None:
        super().__init__(update)
        self.logger.disabled = True  # it would print each error twice more
        self.has_user_handlers = False
        self._is_training_done = is_done

    def add_trainer_handler(self, event: Events, handler: Callable[..., object]) -> None:
        super().add_event_handler(event, handler)

    def add_event_handler(self, *arguments: Any, **keywords: Any) -> Any:
        self.has_user_handlers = True
        return super().add_event_handler(*arguments, **keywords)

    def _is_done(self, state: Any) -> bool:  # type: ignore[override]
        return self._is_training_done()

    def fire_missed_events(self, is_epoch_end: bool) -> None:
        """Fire the events of the last update before a snapshot, which a stop has prevented."""
        self.fire_event(Events.ITERATION_COMPLETED)
        if is_epoch_end:
            self.fire_event(Events.EPOCH_COMPLETED)

    def set_epoch_position(self, position: int, length: int | None) -> None:
        self._init_iter, self.state.epoch_length = position, length


class BatchFeed:
    """The engine's data: an endless iterator, because `state.epoch_length` ends each epoch."""

    def __init__(self, fetch_batch: Callable[[], Any]) -> None:
        self._fetch_batch = fetch_batch

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return self._fetch_batch()
