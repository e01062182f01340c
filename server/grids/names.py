"""The names by which a Grid's nodes are known."""

import re

from flwr.serverapp import Grid

from fedsieve.common.errors import printable
from fedsieve.server.grids.base import NamedGrid


class NodeNames:
    """Gives each connected node a name of its own, which it keeps for as long as it stays.

    Unlike a certificate, a SuperLink may give a node no name, or one that is taken. Only that node
    is then named by its id, so that no newcomer can make another client lose its history.
    """

    def __init__(self) -> None:
        self._given: dict[int, str] = {}

    def of(self, grid: Grid) -> dict[int, str]:
        if isinstance(grid, NamedGrid):
            return grid.names()
        wanted = {node.node_id: printable(node.name, 64).strip() for node in grid.get_nodes()}
        self._given = {node: name for node, name in self._given.items() if node in wanted}
        taken = set(self._given.values())
        for node in sorted(wanted.keys() - self._given.keys()):
            name = wanted[node]
            if not name or name in taken or re.fullmatch(r"node-\d+", name):
                name = f"node-{node}"
            self._given[node] = name
            taken.add(name)
        return dict(self._given)
