"""A whole federation on this machine."""

from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from fedsieve.api.launcher import Launcher
from fedsieve.common.settings import ClientProcessSettings, RunSettings

if TYPE_CHECKING:
    from fedsieve.server.federation.events import Listener
    from fedsieve.server.run.records import Summary


def run_locally(
    settings: RunSettings, out: Path, *, resume: bool, on_event: "Listener"
) -> "Summary":
    """Each client is a process, unless it needs code that no other process could import."""
    names = settings.model, settings.loss, settings.attack or ""
    in_processes = not any(name.startswith("__main__:") for name in names)
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(TemporaryDirectory(prefix="fedsieve-")))
        launcher = stack.enter_context(Launcher(scratch)) if in_processes else None
        # The launcher imports torch on another core meanwhile.
        import torch

        from fedsieve.api.joining import app_for
        from fedsieve.api.listening import with_live_report
        from fedsieve.api.provisioning import write_parties
        from fedsieve.api.serving import grid_for
        from fedsieve.api.splitting import share_out
        from fedsieve.report.page import write_report
        from fedsieve.server import MemoryGrid, open_run
        from fedsieve.server.run.store import check_unused

        check_unused(out, resume=resume)
        if launcher:
            torch.set_num_threads(max(1, torch.get_num_threads() // settings.clients))
        parties = share_out(settings, out)
        write_parties(scratch, parties, hosts=[])
        clients = {
            name: ClientProcessSettings(
                data=scratch / name / "data.npz",
                state=out / "clients" / name,
                **parties.choices_of(name),
            )
            for name in parties.clients
        }
        apps = {name: app_for(own) for name, own in clients.items()}  # a bad attack fails here
        run = stack.enter_context(
            open_run(
                out,
                parties.settings,
                resume=resume,
                on_event=with_live_report(out, on_event),
                holdings=parties.holdings,
                needs_everyone=True,
            )
        )
        if launcher and not run.has_ended:
            grid = stack.enter_context(grid_for(run, len(apps), "127.0.0.1:0", scratch / "server"))
            launcher.start(clients, grid.port, torch.get_num_threads(), on_failure=grid.abort)
            summary = run.conduct(grid)
        else:
            summary = run.conduct(MemoryGrid(apps))
        write_report(out)
        return summary
