"""Tells each client how the run ended, and hands it the model if that is released."""

from flwr.app import RecordDict
from flwr.serverapp import Grid

from fedsieve.common.protocol.messages import RELEASE, pack
from fedsieve.common.protocol.notes import Release
from fedsieve.common.protocol.weights import CHANGING, FlatModel
from fedsieve.common.storage.files import read_stored
from fedsieve.common.storage.model_file import ModelNote, load_weights
from fedsieve.server.federation.asking import ask_all
from fedsieve.server.federation.context import RunContext
from fedsieve.server.federation.remedy import plain_method
from fedsieve.server.grids.names import NodeNames
from fedsieve.server.run.records import Summary
from fedsieve.server.run.statement import HEADLINES, client_facts, counted, run_facts


def deliver(context: RunContext, summary: Summary, grid: Grid) -> None:
    """From the run's folder, so a client that was away can be served by resuming the run."""
    settings, path = context.settings, context.store.folder / summary.model_file
    if not summary.sha256 or not path.exists():
        return
    note, weights = read_stored(path, ModelNote)
    first = context.first_model(is_linear=note.model != settings.model)
    model = FlatModel(load_weights(first, weights, path))
    arrays = model.export(CHANGING) if summary.released else {}
    unremedied = settings.model_copy(update={"remedy": type(settings.remedy)()})

    def content_for(name: str) -> RecordDict:
        # Alone, a client would need no remedy. The seed here is neither the run's nor its secret.
        plain = plain_method(unremedied, note.data_schema, 0, 0, summary.clients[name].samples)
        release = Release(
            run=context.run,
            cycle=summary.audits[-1].cycle if summary.audits else 0,
            model=note,
            sha256=summary.sha256 if summary.released else None,
            headline=HEADLINES[summary.verdict],
            facts=run_facts(summary, counted),
            own=client_facts(summary, name),
            method=None if context.app else plain,
        )
        return pack(release, arrays)

    nodes = NodeNames()
    ask_all(
        grid,
        lambda: {node: name for node, name in nodes.of(grid).items() if name in summary.clients},
        RELEASE,
        content_for,
        lambda reply: None,
        faulty=settings.faulty,
        deadline=settings.network.deadline,
    )
