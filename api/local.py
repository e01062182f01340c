"""A whole federation on this machine."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from fedsieve.api.launcher import Launcher
from fedsieve.common.plugins import LENT, lent
from fedsieve.common.settings import ClientProcessSettings, RunSettings

if TYPE_CHECKING:
    from fedsieve.api.splitting import Parties
    from fedsieve.server.federation.events import Listener
    from fedsieve.server.run.records import Summary


def run_locally(
    settings: RunSettings, out: Path, *, resume: bool, on_event: "Listener"
) -> "Summary":
    """Each client is a process, unless it needs code that no other process could import."""
    names = settings.model, settings.loss, settings.reader or "", settings.attack or ""
    in_processes = not any(name.startswith(("__main__:", LENT)) for name in names)
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(TemporaryDirectory(prefix="fedsieve-")))
        launcher = stack.enter_context(Launcher(scratch)) if in_processes else None
        # The launcher imports torch on another core meanwhile.
        import torch

        from fedsieve.api.joining import app_for
        from fedsieve.api.listening import run_listener
        from fedsieve.api.provisioning import write_bundles
        from fedsieve.api.serving import grid_for
        from fedsieve.api.splitting import share_out
        from fedsieve.report.page import write_report
        from fedsieve.server import MemoryGrid, open_run
        from fedsieve.server.run.store import check_unused

        check_unused(out, resume=resume)
        if launcher:
            torch.set_num_threads(max(1, torch.get_num_threads() // settings.clients))
        listener = stack.enter_context(
            run_listener(out, on_event, tensorboard=settings.tensorboard)
        )
        parties = share_out(settings, out)
        clients = dict(_client_settings(parties, scratch, out))
        if any(lent(str(own.data)) is not None for own in clients.values()):
            launcher = None
        apps = {name: app_for(own) for name, own in clients.items()}  # a bad attack fails here
        run = stack.enter_context(
            open_run(
                out,
                parties.settings,
                resume=resume,
                on_event=listener,
                holdings=parties.holdings,
                needs_everyone=True,
            )
        )
        if launcher and not run.has_ended:
            write_bundles(scratch, clients, hosts=[])
            grid = stack.enter_context(grid_for(run, len(apps), "127.0.0.1:0", scratch / "server"))
            launcher.start(clients, grid.port, torch.get_num_threads(), on_failure=grid.abort)
            summary = run.conduct(grid)
        else:
            summary = run.conduct(MemoryGrid(apps))
        write_report(out)
        return summary


def _client_settings(
    parties: "Parties", scratch: Path, out: Path
) -> Iterator[tuple[str, ClientProcessSettings]]:
    """A client gets a file with its share. But a user's Dataset is read again, not copied."""
    from fedsieve.common.data import write_npz
    from fedsieve.common.data.records import LiveRecord

    source = parties.settings.data
    for index, (name, data) in enumerate(parties.clients.items()):
        own = parties.choices_of(name) | {"state": out / "clients" / name}
        if data.records is not None and isinstance(data.records[0], LiveRecord):
            own["data"] = source[index] if isinstance(source, list) else source
            own |= {"reader": parties.settings.reader, "only_samples": data.rows.tolist()}
        else:
            write_npz(own.setdefault("data", scratch / name / "data.npz"), data)
        yield name, ClientProcessSettings(**own)
