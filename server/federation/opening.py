"""The one way to open a run."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from flwr.serverapp import Grid

from fedsieve.common.data import Schema
from fedsieve.common.settings import ServerSettings
from fedsieve.common.task.presets import with_presets
from fedsieve.server.federation.events import Listener, ignore
from fedsieve.server.federation.loop import Federation
from fedsieve.server.federation.own_app import OwnApp
from fedsieve.server.federation.survey import MAX_PROFILE_BYTES, survey
from fedsieve.server.run.holdings import Holdings, fingerprint
from fedsieve.server.run.migrations import upgrade_settings
from fedsieve.server.run.origin import going_on_from
from fedsieve.server.run.records import Summary
from fedsieve.server.run.saved import SavedModel
from fedsieve.server.run.setup import Setup
from fedsieve.server.run.store import SUMMARY, RunStore, check_unused, setup_of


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
) -> Iterator["Run"]:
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
    with ExitStack() as stack:
        yield Run(Path(out), settings, stack, resume, on_event, app, holdings, needs_everyone)


@dataclass
class Run:
    """With no shadow data, it claims its folder only once the clients have given the schema."""

    _out: Path
    _settings: ServerSettings
    _stack: ExitStack
    _resume: bool
    _on_event: Listener
    _app: OwnApp | None
    _holdings: Holdings | None
    _needs_everyone: bool

    def __post_init__(self) -> None:
        out, held = self._out, self._holdings
        check_unused(out, resume=self._resume)
        self._setup = setup = held.setup if held else setup_of(out) or Setup()
        settings = upgrade_settings(self._settings, setup.began_in, setup.began_with)
        self._settings = settings = going_on_from(settings, setup)
        self._federation: Federation | None = None
        if not held and not settings.shadow and "training" not in setup.schemas:
            if self.has_ended and (note := SavedModel.read(out).note):
                setup.schemas["training"] = note.data_schema
            elif settings.own_task:
                setup.schemas["training"] = Schema.opaque()
            else:
                return
        self._open()

    @property
    def has_ended(self) -> bool:
        return (self._out / SUMMARY).exists()

    def max_reply_bytes(self) -> int:
        return self._federation.max_reply_bytes if self._federation else MAX_PROFILE_BYTES

    def conduct(self, grid: Grid) -> Summary:
        """Train, audit and retrain with the Grid's clients. An ended run just gives its summary."""
        if not self._federation:
            self._setup.schemas["training"] = survey(grid, self._settings)
        return (self._federation or self._open()).conduct(grid)

    def _open(self) -> Federation:
        holdings = self._holdings or Holdings.read(self._settings, self._setup)
        settings, data = with_presets(self._settings, holdings.schema), holdings.fingerprints
        if settings.init:
            data = data | {
                "init": fingerprint(
                    *(a for _, a in sorted(SavedModel.read(settings.init).arrays.items()))
                )
            }
        store = RunStore(self._out, settings, self._setup, data, resume=self._resume)
        self._federation = Federation(
            settings,
            holdings,
            self._stack.enter_context(store),
            self._on_event,
            needs_everyone=self._needs_everyone,
            app=self._app,
        )
        return self._federation
