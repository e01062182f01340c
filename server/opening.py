"""Opens the run of a server whose clients are elsewhere."""

from pathlib import Path

from fedsieve.common.presets import settled
from fedsieve.common.settings import ServerSettings
from fedsieve.server.holdings import Holdings
from fedsieve.server.migrations import upgrade_settings
from fedsieve.server.setup import Setup
from fedsieve.server.store import RunStore, setup_of


def open_server_run(
    settings: ServerSettings, out: Path, *, resume: bool
) -> tuple[ServerSettings, Holdings, RunStore]:
    """A new run draws its secret. One that is resumed keeps it, and the defaults it began with."""
    setup = setup_of(out) or Setup()
    settings = upgrade_settings(settings, setup.began_in)
    holdings = Holdings.read(settings, setup)
    settings = settled(settings, holdings.schema)
    return settings, holdings, RunStore(out, settings, setup, holdings.fingerprints, resume=resume)
