"""Attacks that a client can mount alone, as Flower mods around its train handler."""

from collections.abc import Callable

import numpy as np
from flwr.app import Context, Message
from flwr.clientapp.typing import ClientAppCallable, Mod
from numpy.typing import NDArray

from fedsieve.common.learner import Work
from fedsieve.common.messages import arrays_of, note_of, pack
from fedsieve.common.plugins import resolve
from fedsieve.common.seeds import generator

Gradient = NDArray[np.float32]
Attack = Callable[[Gradient, np.random.Generator], Gradient]
"""From the gradient that an honest client would send to the one that is sent."""

_STRENGTH = 5


def _noise(gradient: Gradient, rng: np.random.Generator) -> Gradient:
    return rng.normal(0, _STRENGTH * gradient.std(), gradient.shape).astype(gradient.dtype)


ATTACKS: dict[str, Attack] = {
    "sign-flip": lambda gradient, rng: -_STRENGTH * gradient,
    "noise": _noise,
    "nan": lambda gradient, rng: np.full_like(gradient, np.nan),
}


def attack_mod(name: str) -> Mod:
    attack = resolve(name, ATTACKS, "attack")

    def mod(message: Message, context: Context, honest: ClientAppCallable) -> Message:
        reply, work = honest(message, context), note_of(message, Work)
        arrays = arrays_of(reply.content)
        rng = generator(work.seed, work.cycle, work.round, context.node_id)
        forged = arrays | {"gradient": attack(arrays["gradient"], rng)}
        reply.content["arrays"] = pack(arrays=forged)["arrays"]
        return reply

    return mod
