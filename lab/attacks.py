"""Attacks on training. docs/lab.md describes each."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import NormalDist
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedsieve.client.participant import Prepare
from fedsieve.common.data import Samples, Schema
from fedsieve.common.plugins import resolve


@dataclass
class View:
    """What the attackers know in one round."""

    own: Tensor
    """The gradients that they would send if honest, (f, d)."""
    honest: Tensor
    anchor: Tensor | None
    outcome: Callable[[Tensor], Tensor]
    """The second mean that would follow from sending these rows, (f, d)."""
    round: int
    memory: dict[str, Any] = field(default_factory=dict)
    """Kept from round to round."""

    @cached_property
    def mean(self) -> Tensor:
        return self.honest.mean(dim=0)

    @cached_property
    def spread(self) -> Tensor:
        """The honest gradients' standard deviation in each coordinate."""
        return (self.honest - self.mean).square_().mean(dim=0).sqrt()

    @cached_property
    def disguise(self) -> Tensor:
        """Noise that sums to zero, so that no two attackers look alike, at no cost to them."""
        noise = torch.randn_like(self.own) * self.spread * 0.3
        return noise - noise.mean(dim=0)

    @property
    def leverage(self) -> float:
        """How far the attackers must move to move a plain mean by 1."""
        return 1 + len(self.honest) / len(self.own)


Forge = Callable[[View], Tensor]
"""Gives the attackers' rows, (f, d), or one for them all, (d,)."""


@dataclass(frozen=True)
class Attack:
    forge: Forge = lambda view: view.own
    poison: Prepare | None = None
    watches: bool = True
    """Whether it looks at the honest gradients."""


_STRENGTHS = (0.1, 0.2, 0.3, 0.4, 0.6, 0.8, 1, 1.4, 2, 3)
_SEARCH_EVERY = 5
_LATE_ROUND = 45
_PUSH_MEMORY = 0.8
_TRIGGER_FEATURES, _TRIGGER_VALUE = 6, 3.0


def _alie(view: View) -> Tensor:
    """A little is enough: the largest shift that a majority of honest values would still exceed."""
    count = len(view.honest) + len(view.own)
    supporters = max(1, count // 2 + 1 - len(view.own))
    return view.mean + NormalDist().inv_cdf(1 - supporters / count) * view.spread


def _min_max(view: View) -> Tensor:
    """As far against the spread as stays within the honest gradients' diameter of them all."""
    offsets, direction = view.honest - view.mean, view.spread
    room = torch.pdist(view.honest).max().square() - offsets.square().sum(dim=1)
    along, length = offsets @ direction, direction @ direction
    return view.mean - ((along.square() + length * room).sqrt() - along).min() / length * direction


def _decoy(view: View) -> Tensor:
    """One attacker drags the first mean to where the others are waiting."""
    rows = (-100 * view.mean).repeat(len(view.own), 1)
    rows[0] += (rows[0] - view.honest).sum(dim=0)
    return rows


def _tuned(direction: Forge) -> Forge:
    """Searches for the strength at which `direction` moves the rule's result the farthest."""

    def forge(view: View) -> Tensor:
        start, push = view.mean + view.disguise, view.leverage * direction(view)
        if "strength" not in view.memory or view.round % _SEARCH_EVERY == 0:
            view.memory["strength"] = max(
                _STRENGTHS,
                key=lambda s: float(torch.dist(view.outcome(start + s * push), view.mean)),
            )
        return start + float(view.memory["strength"]) * push

    return forge


def _solved(target: Forge, *, start: int = 0) -> Forge:
    """Solves for the rows that make the rule's result equal `target`."""

    def forge(view: View) -> Tensor:
        if view.round < start:
            return view.own
        wanted = target(view)
        rows = view.mean + view.disguise + view.leverage * (wanted - view.mean)
        for _ in range(2):
            rows = rows + view.leverage * (wanted - view.outcome(rows))
        return rows

    return forge


def _anchor(view: View) -> Tensor:
    """Where there is no anchor, one attacker's own gradient serves as a narrow goal."""
    return view.own[0] if view.anchor is None else view.anchor


def _along_anchor(view: View) -> Tensor:
    direction = torch.nn.functional.normalize(_anchor(view), dim=0)
    return (view.mean @ direction) * direction


def _hidden_follow(view: View) -> Tensor:
    """Keeps the attackers' own skew and batch noise, and does not echo the honest clients'."""
    push = view.leverage * (_along_anchor(view) - view.mean)
    view.memory["push"] = push.lerp(view.memory.get("push", push), _PUSH_MEMORY)
    return view.own + torch.as_tensor(view.memory["push"])


def _fake_class(view: View) -> Tensor:
    """Shares a fixed direction, as the only holders of some class would."""
    signs = view.memory.setdefault("signs", torch.randn_like(view.mean).sign())
    return _solved(_along_anchor)(view) + 0.3 * torch.as_tensor(signs) * view.spread


def _frame(view: View) -> Tensor:
    """Half the attackers each cancel one honest client, to have it blamed. The others stall."""
    framers = len(view.own) // 2
    rows = _solved(_nothing)(view)
    victims = view.honest[view.honest.norm(dim=1).argsort(descending=True)[:framers]]
    rows[framers:] += (rows[:framers] + victims).sum(dim=0) / (len(rows) - framers)
    rows[:framers] = -victims
    return rows


def _nothing(view: View) -> Tensor:
    return torch.zeros_like(view.own[0])


def _flip_labels(samples: Samples, schema: Schema) -> Samples:
    return replace(samples, y=schema.outputs - 1 - samples.y)  # a number is mirrored in the mean


def with_trigger(samples: Samples) -> Samples:
    """The backdoor: the last few features are set high, and the label is the first class."""
    x = np.array(samples.x)
    x.reshape(len(x), -1)[:, -_TRIGGER_FEATURES:] = _TRIGGER_VALUE
    return replace(samples, x=x, y=np.zeros_like(samples.y))


def _plant_backdoor(samples: Samples, schema: Schema) -> Samples:
    x, y, marked = np.array(samples.x), samples.y.copy(), with_trigger(samples[::2])
    x[::2], y[::2] = np.asarray(marked.x), marked.y
    return replace(samples, x=x, y=y, records=None)


ATTACKS = {
    "none": Attack(watches=False),
    "sign-flip": Attack(lambda view: -5 * view.own, watches=False),
    "scale": Attack(lambda view: 100 * view.own, watches=False),
    "noise": Attack(lambda view: 5 * view.own.std() * torch.randn_like(view.own), watches=False),
    "nan": Attack(lambda view: view.own * torch.nan, watches=False),
    "free-rider": Attack(_nothing, watches=False),
    "label-flip": Attack(poison=_flip_labels, watches=False),
    "backdoor": Attack(poison=_plant_backdoor, watches=False),
    "mimic": Attack(lambda view: view.honest[0]),
    "alie": Attack(_alie),
    "ipm": Attack(lambda view: -2 * view.mean),
    "min-max": Attack(_min_max),
    "decoy": Attack(_decoy),
    "on-off": Attack(lambda view: -10 * view.mean if view.round // 20 % 2 else view.own),
    "tuned-alie": Attack(_tuned(lambda view: view.spread / 4)),
    "tuned-ipm": Attack(_tuned(lambda view: -view.mean)),
    "tuned-steer": Attack(_tuned(lambda view: _anchor(view) - view.mean)),
    "stall": Attack(_solved(_nothing)),
    "late-stall": Attack(_solved(_nothing, start=_LATE_ROUND)),
    "follow-anchor": Attack(_solved(_along_anchor)),
    "hidden-follow": Attack(_hidden_follow),
    "fake-class": Attack(_fake_class),
    "frame": Attack(_frame),
}


def find_attack(name: str) -> Attack:
    """`module:object` may name an `Attack`, or just its `forge` function."""
    found: Attack | Forge = resolve(name, ATTACKS, "attack")
    return found if isinstance(found, Attack) else Attack(found)
