"""Trains several fold models in each round, as if they were one."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from fedsieve.common.learner import Assignment, Learner
from fedsieve.common.protocol.weights import FlatModel
from fedsieve.common.scores import Mask
from fedsieve.common.task.built_in import SchemaTask
from fedsieve.common.task.devices import on_device
from fedsieve.common.task.losses import usual_loss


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
        self._is_dense = (
            isinstance(task := whole.task, SchemaTask)
            and task.model_name in ("linear", "mlp")
            and task.loss is usual_loss
            and bool(task.schema.limit)
            and whole.samples.records is None
        )

    def gradient(self, work: Assignment, previous: Tensor | None = None) -> Tensor:
        if self._is_dense and work.local_steps == 1 and not work.noise_multiplier:
            total = self._all_at_once(work).mul_(1 - work.momentum)
            return (
                total if previous is None else total.add_(previous.to(total), alpha=work.momentum)
            )
        count = len(self._parts)
        earlier = [None] * count if previous is None else previous.chunk(count)
        pairs = zip(self._parts, earlier, strict=True)
        return torch.cat([part.gradient(work, momentum) for part, momentum in pairs])

    def _all_at_once(self, work: Assignment) -> Tensor:
        """For a stack of linear layers with ReLUs between. Small ones spend their time on calls.

        A layer's gradient for one sample is its input times its output's gradient. So each sample
        can be measured, clipped and weighed before any is formed.
        """
        whole, rows = self._whole, np.stack([part.next_rows(work) for part in self._parts])
        batch = whole.task.batch(whole.samples, rows.ravel(), training=True)
        x, labels = on_device(batch, whole.device)
        parameters = zip(*(part.flat.trainable for part in self._parts), strict=True)
        stacked = [torch.stack(group).detach() for group in parameters]
        inputs, outputs = [x.view(*rows.shape, -1)], []
        for weight, bias in zip(stacked[::2], stacked[1::2], strict=True):
            outputs.append(torch.baddbmm(bias[:, None], inputs[-1], weight.mT).requires_grad_())
            inputs.append(outputs[-1].relu())
        losses = usual_loss(outputs[-1].flatten(0, 1), labels).view(rows.shape)
        slopes = torch.autograd.grad(losses.sum(), outputs)
        layers = [(given.detach(), slope) for given, slope in zip(inputs, slopes, strict=False)]
        weights = whole.weigh(work, rows, losses.detach()) / rows.shape[1]
        if limit := whole.treatment.clip:
            squares = [(a.square().sum(2) + 1) * slope.square().sum(2) for a, slope in layers]
            weights *= (limit / torch.stack(squares).sum(0).sqrt()).clamp(max=1)
        pieces: list[Tensor] = []
        for given, slope in layers:
            weighed = slope * weights[:, :, None]
            pieces += (weighed.mT @ given).flatten(1), weighed.sum(dim=1)
        return torch.cat(pieces, dim=1).flatten()
