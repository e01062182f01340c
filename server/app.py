"""The Flower ServerApp."""

import logging
from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedsieve.common.errors import InputError
from fedsieve.common.settings import ServerSettings, load_settings
from fedsieve.server.federation.opening import open_run

log = logging.getLogger("flwr.fedsieve")  # `flwr run --stream` shows only Flower's loggers


def server_app() -> ServerApp:
    """The app that conducts the run that Flower's run config describes.

    There, `out` is the run's folder, `resume` goes on with it, `config` names a TOML file, and
    the other keys override that file. An empty value counts as not given.

    >>> server = server_app()  # name it as the `serverapp` of your pyproject.toml
    """
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        values = {key: value for key, value in context.run_config.items() if value != ""}
        out, config = values.pop("out", None), values.pop("config", None)
        resume = bool(values.pop("resume", False))
        if not out:
            raise InputError("the run config needs `out`, the folder for the results")
        settings = load_settings(ServerSettings, Path(str(config)) if config else None, values)
        with open_run(str(out), settings, resume=resume) as run:
            summary = run.conduct(grid)
        log.info("Verdict: %s. Metrics: %s. See %s", summary.verdict, summary.metrics, out)

    return app
