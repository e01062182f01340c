"""Copies of the momentum on disk, one for each of the server's latest checkpoints."""

from pathlib import Path

from flwr.app import Context
from pydantic import BaseModel

from fedsieve.client.training import has_answered, latest_round, remember
from fedsieve.common.learner import Assignment
from fedsieve.common.protocol.messages import arrays_of
from fedsieve.common.storage.files import encode_stored, read_stored, write_atomically

# The server keeps two checkpoints, and may die before it has written the one that it announced.
_KEPT = 3


class _Moment(BaseModel):
    cycle: int
    round: int


def save_momentum(folder: Path, context: Context, run: str) -> None:
    if when := latest_round(context, run):
        content = encode_stored(_Moment(cycle=when[0], round=when[1]), arrays_of(context.state))
        write_atomically(folder / f"momentum-{when[0]}-{when[1]}.safetensors", content, mode=0o600)
        for _, path in _copies(folder)[:-_KEPT]:
            path.unlink()


def restore_momentum(folder: Path, context: Context, work: Assignment) -> None:
    """If either side has restarted, go back to the last copy from before this round."""
    latest, now = latest_round(context, work.run), (work.cycle, work.round)
    if (latest and latest < now) or has_answered(context, work):
        return
    earlier = None
    for when, path in _copies(folder):
        if when >= now:
            path.unlink()  # from rounds that the server has lost
        elif when[0] == work.cycle:
            earlier = Assignment(run=work.run, cycle=when[0], round=when[1]), path
    if earlier:
        remember(context, earlier[0], read_stored(earlier[1], _Moment)[1])


def _copies(folder: Path) -> list[tuple[tuple[int, int], Path]]:
    named = ((path.stem.split("-"), path) for path in folder.glob("momentum-*.safetensors"))
    return sorted(((int(cycle), int(number)), path) for (_, cycle, number), path in named)
