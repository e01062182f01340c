"""The terminal: one console for log lines and the progress bar, so neither garbles the other."""

import logging
import time

from rich import box
from rich.console import Console
from rich.table import Table

# Names and messages from clients must stay text.
console = Console(markup=False, highlight=False, emoji=False)

_QUIET_SECONDS = 30
_MAX_WORD = 14
_MAX_REMEMBERED = 10_000


class _Handler(logging.Handler):
    """Prints a repeated warning once in a while. rounds.jsonl has every instance."""

    def __init__(self) -> None:
        super().__init__()
        self._printed: dict[str, float] = {}

    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        if warning:
            now, text = time.monotonic(), record.getMessage()
            if now < self._printed.get(text, -_QUIET_SECONDS) + _QUIET_SECONDS:
                return
            if len(self._printed) > _MAX_REMEMBERED:
                self._printed.clear()
            self._printed[text] = now
        console.print(self.format(record), style="yellow" if warning else None, soft_wrap=True)


def show_logs(*, timed: bool) -> None:
    handler, prefix = _Handler(), "%(asctime)s " if timed else ""
    handler.setFormatter(logging.Formatter(f"{prefix}%(message)s", datefmt="%Y-%m-%d %H:%M:%S"))
    logger = logging.getLogger("fedsieve")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)


def print_table(heads: list[str], rows: list[list[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, head in enumerate(heads):
        table.add_column(
            head, justify="right" if index else "left", min_width=_widest_word(rows, index)
        )
    for row in rows:
        table.add_row(*row)
    console.print()
    console.print(table)


def _widest_word(rows: list[list[str]], column: int) -> int:
    """So that a narrow terminal wraps cells between words, and cuts none short."""
    widths = (len(word) for row in rows for word in row[column].split())
    return min(max(widths, default=1), _MAX_WORD)
