"""Each command as a function. Keywords are settings, as in a TOML file: see docs/python.md."""

from fedsieve.api.commands import audit, client, demo, lab, provision, run, server
from fedsieve.cli.new import new_project as new
from fedsieve.cli.predict import Predictor
from fedsieve.cli.report import write_report as report
from fedsieve.common.errors import InputError, RunError
from fedsieve.common.wire.authority import Authority

__all__ = [
    "Authority",
    "InputError",
    "Predictor",
    "RunError",
    "audit",
    "client",
    "demo",
    "lab",
    "new",
    "provision",
    "report",
    "run",
    "server",
]
