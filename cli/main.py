"""The commands and their flags."""

import io
import os
import signal
import sys
from collections.abc import Callable
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from fedsieve.cli import certs

app = typer.Typer(
    help="Federated learning that survives malicious clients and audits membership leakage.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(certs.app, name="certs")

_KINDS = "a table, .npz, IDX images, or a folder of images or sound"

Config = Annotated[Path | None, Option(help="A TOML file of settings. Flags override it.")]
Data = Annotated[Path | None, Option(help=f"Training data: {_KINDS}.")]
Label = Annotated[str | None, Option(help="A table's label column, by name or number.")]
User = Annotated[str | None, Option(help="A column of user ids, to audit per user.")]
Shadow = Annotated[Path | None, Option(help="Data for the audit, shareable with every client.")]
Test = Annotated[Path | None, Option(help="Data for measuring accuracy.")]
Model = Annotated[str | None, Option(help="A model from docs/models.md, or module:function.")]
Task = Annotated[str | None, Option(help="classification, regression, or module:Class for a Task.")]
Loss = Annotated[str | None, Option(help="module:function, for a per-sample loss of your own.")]
Reader = Annotated[str | None, Option(help="module:function, to read data your own way.")]
Device = Annotated[str | None, Option(help="cpu (default), cuda, cuda:N or auto.")]
Init = Annotated[Path | None, Option(help="Start from a released run, or a safetensors file.")]
Public = Annotated[
    bool | None, Option("--public-weights", help="The first weights never saw any client's data.")
]
Clients = Annotated[int | None, Option(help="How many clients take part (default 5).")]
MaxFaulty = Annotated[int | None, Option(help="How many may be hostile (default: a fifth).")]
Rounds = Annotated[int | None, Option(help="Rounds in each cycle (default: as the data needs).")]
Seed = Annotated[int | None, Option(help="Makes a run on this machine repeat (default 0).")]
NoAudit = Annotated[bool, Option("--no-audit", help="Train once, and release without an audit.")]
Resume = Annotated[bool, Option("--resume", help="Go on from the last checkpoint in --out.")]
Out = Annotated[Path, Option(help="The folder for the results. It is never overwritten.")]
Attack = Annotated[
    str | None, Option(help="For experiments: an attack from docs/lab.md, or module:object.")
]
Certs = Annotated[Path, Option(help="This party's bundle, from `fedsieve certs`.")]
OwnModel = Annotated[str | None, Option(help="module:function, if the run had its own.")]
Board = Annotated[bool | None, Option("--tensorboard", help="Write curves to OUT/tensorboard.")]
RunFolder = Annotated[Path, Argument(metavar="DIR", help="A run's folder.")]


def _settings_flags(context: typer.Context, *others: str) -> dict[str, Any]:
    """The command's flags under their settings' names, less the `others` that are no settings."""
    flags = {k: v for k, v in context.params.items() if k not in ("config", *others)}
    if flags.pop("no_audit", False):
        flags["audit.enabled"] = False
    for flag, setting in {"listen": "network.listen", "targets": "audit.targets"}.items():
        if flag in flags:
            flags[setting] = flags.pop(flag)
    return flags


def _show_logs(*, timed: bool = False) -> None:
    from fedsieve.cli.console import show_logs

    show_logs(timed=timed)


def _follow(job: Callable[..., Any], out: Path) -> None:
    """Show a run's progress and then its summary, and exit with its status."""
    from fedsieve.cli.progress import live_progress

    with live_progress() as on_event:
        summary = job(on_event=on_event)
    from fedsieve.cli.summary import show_summary

    raise typer.Exit(show_summary(summary, out))


@app.command()
def demo(
    out: Annotated[Path | None, Option(help="Default: a new folder under runs/.")] = None,
    seed: Seed = None,
    resume: Resume = False,
) -> None:
    """Train on handwritten digits with one attacker, then audit and retrain."""
    from fedsieve.api.digits import demo_settings
    from fedsieve.api.local import run_locally

    _show_logs()
    out = out or Path("runs", f"demo-{datetime.now():%Y%m%d-%H%M%S}")
    with demo_settings({"seed": seed}) as settings:
        _follow(partial(run_locally, settings, out, resume=resume), out)


@app.command()
def check(
    context: typer.Context,
    data: Data = None,
    label: Label = None,
    task: Task = None,
    user: User = None,
    reader: Reader = None,
    config: Config = None,
) -> None:
    """Show how each column of your data is understood, and what looks wrong. It trains nothing."""
    from fedsieve.api.checking import check_data
    from fedsieve.cli.checkup import show_checkup
    from fedsieve.common.settings import CheckSettings, load_settings

    _show_logs()
    show_checkup(check_data(load_settings(CheckSettings, config, _settings_flags(context))))


@app.command()
def run(
    context: typer.Context,
    out: Out,
    data: Annotated[
        list[Path] | None,
        Option(help=f"Training data: {_KINDS}. Give one to share out, or one for each client."),
    ] = None,
    label: Label = None,
    task: Task = None,
    user: User = None,
    shadow: Shadow = None,
    test: Test = None,
    time: Annotated[str | None, Option(help="A column of dates: test on the latest rows.")] = None,
    model: Model = None,
    loss: Loss = None,
    reader: Reader = None,
    device: Device = None,
    clients: Clients = None,
    max_faulty: MaxFaulty = None,
    rounds: Rounds = None,
    seed: Seed = None,
    init: Init = None,
    public_weights: Public = None,
    attack: Attack = None,
    attackers: Annotated[int | None, Option(help="How many clients attack (default 1).")] = None,
    tensorboard: Board = None,
    no_audit: NoAudit = False,
    resume: Resume = False,
    config: Config = None,
) -> None:
    """Split data among client processes on this machine; train, audit and retrain."""
    from fedsieve.api.local import run_locally
    from fedsieve.common.settings import RunSettings, load_settings

    settings = load_settings(RunSettings, config, _settings_flags(context, "out", "resume"))
    _show_logs()
    _follow(partial(run_locally, settings, out, resume=resume), out)


@app.command()
def server(
    context: typer.Context,
    out: Out,
    certs: Certs,
    shadow: Shadow = None,
    test: Test = None,
    label: Label = None,
    task: Task = None,
    user: User = None,
    listen: Annotated[str | None, Option(help="HOST:PORT (default 127.0.0.1:9440).")] = None,
    model: Model = None,
    loss: Loss = None,
    reader: Reader = None,
    device: Device = None,
    clients: Clients = None,
    max_faulty: MaxFaulty = None,
    rounds: Rounds = None,
    seed: Seed = None,
    init: Init = None,
    public_weights: Public = None,
    tensorboard: Board = None,
    no_audit: NoAudit = False,
    resume: Resume = False,
    config: Config = None,
) -> None:
    """Serve one run to clients on other machines."""
    from fedsieve.common.settings import ServerSettings, load_settings

    flags = _settings_flags(context, "out", "resume", "certs")
    settings = load_settings(ServerSettings, config, flags)
    from fedsieve.api.serving import run_server

    def stay() -> None:
        """Clients are about to exit. A supervisor that then stops us would hide the verdict."""
        signal.signal(signal.SIGTERM, signal.SIG_IGN)

    _show_logs(timed=True)
    _follow(partial(run_server, settings, out, certs, resume=resume, on_verdict=stay), out)


@app.command()
def client(
    context: typer.Context,
    server: Annotated[str, Option(help="The server's HOST:PORT.")],
    certs: Certs,
    data: Data = None,
    state: Annotated[Path | None, Option(help="A folder for this client's ledger.")] = None,
    label: Label = None,
    task: Task = None,
    model: Model = None,
    loss: Loss = None,
    reader: Reader = None,
    device: Device = None,
    budget: Annotated[float | None, Option(help="The most it will withdraw (default 0.2).")] = None,
    give_up_after: Annotated[float, Option(help="Seconds to retry a lost server.")] = 86_400,
    attack: Attack = None,
    config: Config = None,
) -> None:
    """Take part in a run with this machine's data."""
    from fedsieve.common.settings import ClientProcessSettings, load_settings

    flags = _settings_flags(context, "server", "certs", "give_up_after")
    settings = load_settings(ClientProcessSettings, config, flags)
    from fedsieve.api.joining import run_client

    _show_logs(timed=True)
    run_client(settings, server, certs, give_up_after=give_up_after)


@app.command()
def provision(
    out: Annotated[Path, Option(help="Gets a folder for the server and for each client.")],
    host: certs.Hosts = None,
    data: Annotated[Path | None, Option(help="Data to share out (default: the demo's).")] = None,
    label: Label = None,
    clients: Clients = None,
    config: Config = None,
) -> None:
    """Make certificates, data and settings for a trial deployment, such as docker compose's."""
    from fedsieve.api.provisioning import provision_parties

    _show_logs()
    provision_parties(out, host or [], config, {"data": data, "label": label, "clients": clients})


@app.command()
def audit(
    context: typer.Context,
    saved: Annotated[Path, Argument(metavar="MODEL", help="A run's folder or a safetensors file.")],
    out: Out,
    shadow: Annotated[Path | None, Option(help="Labelled samples, some of them members.")] = None,
    members: Annotated[Path | None, Option(help="The training data, if it is known.")] = None,
    test: Annotated[Path | None, Option(help="Non-members, if membership is unknown.")] = None,
    targets: Annotated[Path | None, Option(help="More samples to give posteriors for.")] = None,
    label: Label = None,
    task: Task = None,
    user: User = None,
    model: Model = None,
    loss: Loss = None,
    reader: Reader = None,
    device: Device = None,
    rounds: Annotated[int | None, Option(help="Training steps for each reference model.")] = None,
    seed: Seed = None,
    cache: Annotated[Path | None, Option(help="Keeps reference models for later audits.")] = None,
    config: Config = None,
) -> None:
    """Measure what a saved model gives away of its training data."""
    from fedsieve.api.auditing import audit_model
    from fedsieve.cli.summary import show_audit

    flags = _settings_flags(context, "saved", "out", "cache")
    raise typer.Exit(show_audit(audit_model(saved, out, cache, config, flags), out))


@app.command()
def lab(
    config: Annotated[Path, Argument(metavar="SWEEP.toml", help="What to sweep.")],
    out: Annotated[Path, Option(help="The folder for the results. A sweep in it is resumed.")],
    jobs: Annotated[int | None, Option(min=1, help="Processes (default: one a core).")] = None,
) -> None:
    """Compare rules under attack: rule × attack × partition × seed."""
    from fedsieve.common.settings import LabSettings, load_settings

    settings = load_settings(LabSettings, config, {})
    from fedsieve.cli.lab import show_sweep

    show_sweep(settings, out, jobs)


@app.command()
def predict(
    folder: RunFolder,
    data: Annotated[Path, Option(help="Samples to predict for. They need no labels.")],
    out: Annotated[Path, Option(help="The CSV file to write.")],
    keep: Annotated[
        list[str] | None, Option(help="A column of --data to copy, such as an id. Repeat for more.")
    ] = None,
    history: Annotated[
        Path | None, Option(help="For a recommender: its users' known ratings.")
    ] = None,
    top: Annotated[int | None, Option(min=1, help="List each user's best items in --data.")] = None,
    label: Annotated[str | None, Option(help="The label column in --history.")] = None,
    model: OwnModel = None,
    task: Annotated[str | None, Option(help="module:Class, if the run had a Task.")] = None,
    reader: Reader = None,
    day_first: Annotated[
        bool | None, Option("--day-first/--month-first", help="For dates such as 01/02/2026.")
    ] = None,
    decimal: Annotated[str | None, Option(help='"." or ",", for numbers such as 1,234.')] = None,
    encoding: Annotated[str | None, Option(help="A text file's (default: detected).")] = None,
    device: Device = None,
) -> None:
    """Write each sample's class and class probabilities, or the number predicted."""
    from fedsieve.api.predicting import Predictor

    _show_logs()
    predictor = Predictor(
        folder,
        history=history,
        label=label,
        model=model,
        task=task,
        reader=reader,
        day_first=day_first,
        decimal=decimal,
        encoding=encoding,
        device=device or "cpu",
    )
    count = predictor.write_top(data, out, top) if top else predictor.write(data, out, keep or ())
    typer.echo(f"Wrote {count} predictions to {out}")


@app.command()
def export(
    folder: RunFolder,
    out: Annotated[Path, Option(help="The .onnx file to write.")],
    model: OwnModel = None,
) -> None:
    """Write a released model as ONNX, with its scaling inside, and check it in onnxruntime."""
    from fedsieve import api

    difference = api.export(folder, out, model=model)
    typer.echo(f"Wrote {out}. In onnxruntime, its predictions differ by {difference:.1g} at most.")


@app.command()
def new(name: Annotated[Path, Argument(help="The folder to make.")]) -> None:
    """Write a small working project, to put your own model and data in."""
    from fedsieve.api.project import new_project

    new_project(name)
    typer.echo(f"Wrote {name}. In it, try: fedsieve run --config settings.toml --out runs/first")


@app.command()
def report(folder: RunFolder) -> None:
    """Write report.html and print the summary, for a run that has ended or is under way."""
    from fedsieve.cli.summary import show_summary
    from fedsieve.report.page import write_report

    show_summary(write_report(folder), folder)


def main() -> None:
    from fedsieve.common.errors import InputError, RunError

    def stop(number: int, frame: object) -> None:
        resumable = {"demo", "run", "server"}.intersection(sys.argv[1:2])
        hint = " With --resume and the same --out, it goes on from its last checkpoint."
        print(f"\nStopped.{hint if resumable else ''}", file=sys.stderr)
        sys.exit(128 + number)

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # α in an ASCII locale
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # or it would log every failed handshake
    signal.signal(signal.SIGINT, stop)
    signal.signal(signal.SIGTERM, stop)
    try:
        app(prog_name="fedsieve")
    except (InputError, RunError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
