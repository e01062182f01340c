"""Listeners that a job adds to its caller's."""

import gc
import logging
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from fedsieve.common.plugins import needs_extra
from fedsieve.report.page import write_report
from fedsieve.server.federation.events import Event, Listener, Logged
from fedsieve.server.run.records import RoundLine

_REPORT_SECONDS, _MAX_REPORT_SHARE = 30, 0.03


@contextmanager
def log_as_events(on_event: Listener) -> Iterator[None]:
    """The caller's own handlers hear as much as before. With none, Python would print warnings."""

    class Forward(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            on_event(Logged(record.levelno, record.getMessage()))

    logger, handler = logging.getLogger("fedsieve"), Forward()
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


def _with_live_report(folder: Path, on_event: Listener) -> Listener:
    """Rewrites report.html now and then, as the rounds go by."""
    due = time.monotonic() + _REPORT_SECONDS

    def listen(event: Event) -> None:
        nonlocal due
        if isinstance(event, RoundLine) and (start := time.monotonic()) > due:
            write_report(folder)
            gc.collect()  # its figures are full of cycles, and would pile up at 7 MiB each
            due = start + max(_REPORT_SECONDS, (time.monotonic() - start) / _MAX_REPORT_SHARE)
        on_event(event)

    return listen


@contextmanager
def run_listener(folder: Path, on_event: Listener, *, tensorboard: bool) -> Iterator[Listener]:
    """`on_event`, and whatever writes to the run's folder as it goes."""
    listener = _with_live_report(folder, on_event)
    if not tensorboard:
        yield listener
        return
    with needs_extra("tensorboard"):
        from fedsieve.api.curves import Curves
    with closing(Curves(folder / "tensorboard")) as curves:

        def listen(event: Event) -> None:
            curves.add(event)
            listener(event)

        yield listen
