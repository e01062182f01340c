"""What earlier runs' released models were trained on, so that a new holdout avoids it."""

import logging
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from fedsieve.client.ledger import Ledger
from fedsieve.client.split import holdout_draws
from fedsieve.common.data.samples import Ids
from fedsieve.common.protocol.notes import Origin, Plan
from fedsieve.common.settings import ClientSettings
from fedsieve.common.storage.files import Arrays, encode_stored, read_stored, write_atomically

log = logging.getLogger(__name__)

_FILE = "lineage.safetensors"


class _Model(BaseModel):
    sha256: str


def choose_holdout(ledger: Ledger, plan: Plan, settings: ClientSettings, key: str) -> Ids:
    """The units to hold out. None of them is in the weights that the run starts from."""
    if plan.cross_validates and settings.join_folds:
        return ledger.units[:0]
    share = plan.share_held_out(len(np.unique(ledger.units)))
    chosen = holdout_draws(ledger.units, key) < share
    if plan.origin and (earlier := _records_of(plan.origin, settings)):
        own = ledger.own
        is_new = own.units.mean(np.isin(own.contents, earlier["trained"]))[own.units.index] < 0.5
        # A row that looks new may be an old one, saved again. A pass bounds what that can hide.
        chosen = np.isin(ledger.units, earlier["holdout"]) | (chosen & is_new & plan.origin.passed)
    elif plan.origin and plan.origin.clients != []:
        log.warning(
            "This run starts from a model that this client may have trained, but %s has no record "
            "of that. So it can hold nothing out, and its data is not audited.",
            settings.state,
        )
        chosen[:] = False
    return np.unique(ledger.units[chosen & ~chosen.all()])


def record_lineage(folder: Path, ledger: Ledger, sha256: str, settings: ClientSettings) -> None:
    trained = np.append(ledger.members().contents, ledger.planted.contents)
    if ledger.origin and (earlier := _records_of(ledger.origin, settings)):
        trained = np.append(trained, earlier["trained"])
    arrays = {"trained": np.unique(trained), "holdout": ledger.holdout}
    write_atomically(folder / _FILE, encode_stored(_Model(sha256=sha256), arrays), mode=0o600)


def _records_of(origin: Origin, settings: ClientSettings) -> Arrays:
    states = settings.state, *settings.earlier_states
    stored = (read_stored(path, _Model) for state in states for path in state.glob(f"*/{_FILE}"))
    found = [arrays for note, arrays in stored if note.sha256 == origin.sha256]
    return {key: np.concatenate([arrays[key] for arrays in found]) for key in (found or [{}])[0]}
