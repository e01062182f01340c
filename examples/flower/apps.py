"""fedsieve's apps, for a SuperLink with SuperNodes or for the simulation engine."""

from pathlib import Path

from flwr.app import Context

from fedsieve.client import client_app
from fedsieve.client.app import settings_from_node_config
from fedsieve.common.settings import ClientSettings, load_settings
from fedsieve.server import server_app


def settings_for(context: Context) -> ClientSettings:
    """A SuperNode names its own settings. A simulated node finds them beside the server's."""
    if "partition-id" not in context.node_config:
        return settings_from_node_config(context)
    parties = Path(str(context.run_config["config"])).parents[1]
    name = f"client-{int(context.node_config['partition-id']) + 1}"
    return load_settings(ClientSettings, parties / name / "settings.toml", {})


server = server_app()
client = client_app(settings_for)
