"""Trains several fold models in each round, as if they were one."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from fedsieve.common.learner import Assignment, Learner
from fedsieve.common.protocol.weights import FlatModel, copy_of
from fedsieve.common.scores import Mask
from fedsieve.common.task.built_in import SchemaTask
from fedsieve.common.task.devices import on_device, seeded
from fedsieve.common.task.losses import usual_loss

# All of their weights are in linear layers, each used once.
_STACKABLE = ("linear", "mlp", "tabular")


class FoldLearner:
    """`seen` has a row for each of the `models`, with a flag for each of the learner's samples."""

    def __init__(self, whole: Learner, models: Sequence[int], seen: Mask) -> None:
        self.models = list(models)
        self._whole = whole
        self._parts = [
            whole.of_part(np.flatnonzero(flags | ~flags.any()), f"{whole.name}, fold {number}")
            for number, flags in zip(models, seen, strict=True)
        ]
        self.flat = FlatModel(nn.ModuleList(part.flat.model for part in self._parts))
        is_stackable = (
            isinstance(task := whole.task, SchemaTask)
            and task.model_name in _STACKABLE
            and task.loss is usual_loss
            and bool(task.schema.limit)
            and whole.samples.records is None
        )
        self._stack = _stacked([p.flat.model for p in self._parts]) if is_stackable else None

    def gradient(self, work: Assignment, previous: Tensor | None = None) -> Tensor:
        if self._stack and work.local_steps == 1 and not work.noise_multiplier:
            with seeded(work.seed, work.cycle, work.round, self._parts[0].name):
                total = self._all_at_once(self._stack, work).mul_(1 - work.momentum)
            return (
                total if previous is None else total.add_(previous.to(total), alpha=work.momentum)
            )
        count = len(self._parts)
        earlier = [None] * count if previous is None else previous.chunk(count)
        pairs = zip(self._parts, earlier, strict=True)
        return torch.cat([part.gradient(work, momentum) for part, momentum in pairs])

    def _all_at_once(self, stack: nn.Module, work: Assignment) -> Tensor:
        """One pass for all the models, since small ones spend their time on calls.

        A layer's gradient for one sample is its input times its output's gradient. So each sample
        can be measured, clipped and weighed before any is formed.
        """
        whole, rows = self._whole, np.stack([part.next_rows(work) for part in self._parts])
        batch = whole.task.batch(whole.samples, rows.ravel(), training=True)
        x, labels = on_device(batch, whole.device)
        losses = usual_loss(stack(x), labels).view(rows.shape)
        linears = [module for module in stack.modules() if isinstance(module, _StackedLinear)]
        slopes = torch.autograd.grad(losses.sum(), [linear.outputs for linear in linears])
        layers = list(zip(linears, slopes, strict=True))
        weights = whole.weigh(work, rows, losses.detach()) / rows.shape[1]
        if limit := whole.treatment.clip:
            squares = [(a.inputs.square().sum(2) + 1) * b.square().sum(2) for a, b in layers]
            weights *= (limit / torch.stack(squares).sum(0).sqrt()).clamp(max=1)
        decays = losses.new_tensor([whole.decay(work, loss) for loss in losses.mean(1).tolist()])
        pieces: list[Tensor] = []
        for linear, slope in layers:
            weighed = slope * weights[:, :, None]
            shrunk = linear.weight.mul_(decays[:, None, None]).baddbmm_(weighed.mT, linear.inputs)
            pieces += shrunk.flatten(1), weighed.sum(dim=1)
        return torch.cat(pieces, dim=1).flatten()


class _StackedLinear(nn.Module):
    """The same layer of several models. Each takes its own part of the batch."""

    def __init__(self, layers: Sequence[nn.Module]) -> None:
        super().__init__()
        self._weights = [[p.detach() for p in layer.parameters()] for layer in layers]

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = map(torch.stack, zip(*self._weights, strict=True))
        given = x.view(len(weight), -1, x.shape[1])
        self.weight, self.inputs = weight, given.detach()
        self.outputs = torch.baddbmm(bias[:, None], given, weight.mT).requires_grad_()
        return self.outputs.flatten(0, 1)


def _stacked(models: Sequence[nn.Module]) -> nn.Module:
    stack = copy_of(models[0]).train()
    for name, layer in models[0].named_modules():
        if isinstance(layer, nn.Linear):
            stack.set_submodule(name, _StackedLinear([m.get_submodule(name) for m in models]))
    return stack
