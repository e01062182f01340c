"""Puts an attack in a real client, which sees neither the others' gradients nor the anchor."""

from dataclasses import replace
from typing import Any

import torch
from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import ClientAppCallable, Mod
from torch import Tensor

from fedsieve.client import client_app
from fedsieve.common.errors import InputError
from fedsieve.common.learner import Assignment
from fedsieve.common.protocol.messages import arrays_of, note_of, pack
from fedsieve.common.protocol.weights import as_tensor, narrowed
from fedsieve.common.settings import ClientSettings
from fedsieve.common.task.devices import seeded
from fedsieve.lab.attacks import Attack, View, find_attack
from fedsieve.server import Sieve

_STAND_INS = 4


def hostile_app(settings: ClientSettings, name: str) -> ClientApp:
    attack = find_attack(name)
    if attack.poison and settings.own_task:
        raise InputError(f"the attack {name} changes arrays of samples, which a Task does not have")
    return client_app(settings, mods=[attack_mod(attack)], prepare=attack.poison)


def attack_mod(attack: Attack) -> Mod:
    """Other batches of the attacker's own data stand in for the honest clients."""
    states = [RecordDict() for _ in range(_STAND_INS if attack.watches else 0)]
    memory: dict[str, Any] = {}

    def mod(message: Message, context: Context, honestly: ClientAppCallable) -> Message:
        reply, work = honestly(message, context), note_of(message, Assignment)
        own = gradient_of(reply)[None]
        stand_ins = []
        for index, state in enumerate(states):
            message.content.update(pack(work.model_copy(update={"seed": work.seed + 1 + index})))
            stand_ins.append(gradient_of(honestly(message, replace(context, state=state))))
        message.content.update(pack(work))
        honest = torch.stack(stand_ins) if stand_ins else own

        def outcome(rows: Tensor) -> Tensor:
            return Sieve()(torch.cat([honest, rows])).mean

        with seeded(work.seed, work.cycle, work.round, context.node_id):
            forged = attack.forge(View(own, honest, None, outcome, work.round, memory))
        forge_reply(reply, forged.reshape(-1))
        return reply

    return mod


def gradient_of(reply: Message) -> Tensor:
    gradient = as_tensor(arrays_of(reply.content)["gradient"])
    return gradient.float() if gradient.itemsize == 2 else gradient


def forge_reply(reply: Message, gradient: Tensor) -> None:
    """A new record, since the old one is also the client's momentum."""
    arrays = arrays_of(reply.content)
    forged = narrowed(gradient, 8 * arrays["gradient"].itemsize)
    reply.content.update(pack(arrays=arrays | {"gradient": forged}))
