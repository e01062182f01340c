"""The one way to open a run."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedsieve.common.settings import ServerSettings
from fedsieve.common.task.presets import with_presets
from fedsieve.server.federation.events import Listener, ignore
from fedsieve.server.federation.loop import Federation
from fedsieve.server.federation.own_app import OwnApp
from fedsieve.server.run.holdings import Holdings
from fedsieve.server.run.migrations import upgrade_settings
from fedsieve.server.run.setup import Setup
from fedsieve.server.run.store import RunStore, setup_of


@contextmanager
def open_run(
    out: str | Path,
    settings: ServerSettings,
    *,
    resume: bool = False,
    on_event: Listener = ignore,
    app: OwnApp | None = None,
    holdings: Holdings | None = None,
    needs_everyone: bool = False,
) -> Iterator[Federation]:
    """Claim a folder, and give its run, ready to `conduct` over any Flower Grid.

    Args:
        out: The run's folder. No other process can use it until the block ends.
        settings: What to train, and on what data of the server's.
        resume: Whether `out` may hold this same run already. It then keeps its secret, its schema
            and the defaults that it began with.
        on_event: Hears of the start, and of each round and audit.
        app: A Flower app of your own, to train with in place of `TrustedGradient`.
        holdings: The server's data, where it is not read from the files that `settings` name.
        needs_everyone: Whether a client that cannot take part ends the run.

    >>> from fedsieve.client import client_app
    >>> from fedsieve.common.settings import ClientSettings
    >>> from fedsieve.server import MemoryGrid
    >>> north = client_app(ClientSettings(data="data.npz", state="north"))
    >>> settings = ServerSettings(shadow="shadow.npz", test="test.npz", clients=1, rounds=5)
    >>> with open_run("runs/opened", settings) as run:
    ...     run.conduct(MemoryGrid({"north": north})).clients["north"].samples
    100
    """
    out = Path(out)
    setup = holdings.setup if holdings else setup_of(out) or Setup()
    settings = upgrade_settings(settings, setup.began_in)
    holdings = holdings or Holdings.read(settings, setup)
    settings = with_presets(settings, holdings.schema)
    with RunStore(out, settings, setup, holdings.fingerprints, resume=resume) as store:
        yield Federation(
            settings, holdings, store, on_event, needs_everyone=needs_everyone, app=app
        )
