"""Writes a run's model as ONNX, with its scaling and its calibration inside."""

import logging
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor, nn

from fedsieve.api.predicting import Predictor
from fedsieve.common.data.amounts import respellings
from fedsieve.common.data.cells import MISSING
from fedsieve.common.data.columns import DAYS_IN_PERIODS, Column
from fedsieve.common.errors import InputError, RunError
from fedsieve.common.storage.files import write_atomically
from fedsieve.common.task.losses import main_output
from fedsieve.common.task.metrics import predictions

_OPSET = 20  # the first with regular expressions
_CHECKED, _TOLERANCE = 64, 1e-3


class _Whole(nn.Module):
    """From unscaled inputs to predictions. A category is a flag for each name, and for missing."""

    def __init__(self, predictor: Predictor) -> None:
        super().__init__()
        self.model, self.schema, self.decision = (
            predictor.model,
            predictor.schema,
            predictor.decision,
        )

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        schema, x = self.schema, inputs[0]
        if schema.columns:
            x = torch.cat(list(map(_features, schema.columns, inputs)), dim=1)
        if x.is_floating_point():
            x = (x - x.new_tensor(schema.mean)) / x.new_tensor(schema.scale)
            x = torch.where(
                x.isnan(), 0, x.clamp(-schema.limit, schema.limit) if schema.limit else x
            )
        found = predictions(main_output(self.model(x.float())).float(), schema, self.decision)
        if len(schema.classes) == 2:
            return (found[:, 1] > self.decision.threshold).long(), found
        return (found.argmax(dim=1), found) if schema.classes else (found,)


def _features(column: Column, given: Tensor) -> Tensor:
    if column.kind == "category":
        # ONNX cannot hash a string, so a value that is not named is spread over all the buckets.
        unnamed = 1 - given.amax(dim=1, keepdim=True).expand(-1, column.buckets)
        return torch.cat([given[:, :-1], unnamed / max(1, column.buckets)], dim=1).double()
    if column.kind == "date":
        periods = given.new_tensor(DAYS_IN_PERIODS.tolist())
        angles = (2 * np.pi * (given[:, None] / periods).remainder(1)).float()
        return torch.cat([given[:, None], angles.sin().double(), angles.cos().double()], dim=1)
    return given[:, None] if column.kind == "number" else given.double()


def export_onnx(predictor: Predictor, out: Path) -> float:
    """Give the largest difference between onnxruntime's predictions and torch's."""
    schema = predictor.schema
    if schema.is_opaque or schema.id_buckets:
        kind = "a Task's model" if schema.is_opaque else "a model with id columns"
        raise InputError(
            f"{kind} cannot be exported, since its inputs are prepared in Python. Use `fedsieve "
            "predict`, or give api.Predictor(DIR).model to torch.onnx.export"
        )
    if not predictor.is_released:
        raise InputError("this model did not pass its audit, so it is not exported")
    if out.exists() and out.suffix.lower() != ".onnx":
        raise InputError(f"{out} exists and is no .onnx file, so it is not overwritten")
    whole, trial = _Whole(predictor).eval(), dict(_trial_inputs(predictor))
    tensors = tuple(torch.from_numpy(numbers) for numbers, _ in trial.values())
    model = _traced(whole, tensors)
    _name_inputs(model.graph, list(trial), schema.columns)
    outputs = ["prediction", "probabilities"][: len(model.graph.output)]
    _name_outputs(model.graph, outputs, schema.classes)
    helper.set_model_props(model, {"schema": schema.model_dump_json()})

    content = model.SerializeToString()
    try:
        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
        found = session.run(None, {name: given for name, (_, given) in trial.items()})[-1]
    except Exception as error:  # its errors share no other base
        raise InputError(
            f"onnxruntime cannot run this model as torch exports it: {error}"
        ) from error
    with torch.no_grad():
        difference = float(np.abs(found - whole(*tensors)[-1].numpy()).max())
    if not difference <= _TOLERANCE * (schema.target[1] + _TOLERANCE * abs(schema.target[0])):
        raise RunError(f"onnxruntime's predictions differ by {difference:g}, so nothing is written")
    write_atomically(out, content)
    return difference


def _traced(whole: nn.Module, tensors: tuple[Tensor, ...]) -> onnx.ModelProto:
    """On two samples, so that the check shows whether the graph takes any other number."""
    logger, samples = logging.getLogger("torch.onnx"), torch.export.Dim("samples")
    level = logger.level
    logger.setLevel(logging.ERROR)  # it lists the packages whose operators it skips
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                whole,
                tuple(tensor[:2] for tensor in tensors),
                dynamic_shapes=(tuple({0: samples} for _ in tensors),),
                input_names=[f"fedsieve/{index}" for index in range(len(tensors))],
                opset_version=_OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise InputError(f"torch cannot export this model: {error.__cause__ or error}") from error
    finally:
        logger.setLevel(level)
    assert program
    # A column may have any name, so none of the graph's own may stay as plain as it is.
    model = onnx.compose.add_prefix(program.model_proto, "graph/")
    for node in model.graph.node:
        del node.metadata_props[:]  # stack traces, with this machine's paths
    return model


def _trial_inputs(predictor: Predictor) -> Iterator[tuple[str, tuple[Any, Any]]]:
    """Made-up samples: for each input, as `_Whole` takes it and as the file does."""
    schema, rng, start = predictor.schema, np.random.default_rng(0), 0
    if not schema.columns:
        x = (rng.normal(schema.mean, schema.scale, (_CHECKED, *schema.shape))).astype(np.float32)
        yield "x", ((x, x) if schema.limit else (np.abs(x).round(),) * 2)
    for column in schema.columns:
        given: Any
        if column.kind == "category":
            chosen = rng.integers(len(names := [*column.categories, ""]), size=_CHECKED)
            given = np.array(names, dtype=object)[chosen]
            numbers = np.equal.outer(given, names).astype(np.float32)
            numbers[given == "", :-1] = 0
        elif column.kind == "text":
            numbers = given = (rng.random((_CHECKED, column.width)) < 0.01).astype(np.float32)
        else:
            place = start % len(schema.mean)
            numbers = given = rng.normal(schema.mean[place], schema.scale[place], _CHECKED)
            numbers[rng.integers(_CHECKED)] = np.nan
        yield column.name, (numbers, given)
        start += column.width


def _name_inputs(graph: onnx.GraphProto, names: list[str], columns: list[Column]) -> None:
    nodes: list[onnx.NodeProto] = []
    categories = {c.name: c.categories for c in columns if c.kind == "category"}
    for given, name in zip(graph.input, names, strict=True):
        if name in categories:
            nodes += _flags(name, categories[name], given.name)
            given.CopyFrom(helper.make_tensor_value_info(name, TensorProto.STRING, ["samples"]))
        else:
            nodes.append(helper.make_node("Identity", [name], [given.name]))
            given.name = name
    nodes += graph.node
    del graph.node[:]
    graph.node.extend(nodes)


def _flags(name: str, categories: list[str], output: str) -> Iterator[onnx.NodeProto]:
    """Letter case and surrounding spaces do not count, as in `predict`."""
    spellings = [[value, *respellings(value)] if value else [] for value in categories]
    parts = [f"{output}/{index}" for index in range(len(categories) + 1)]
    yield helper.make_node("Constant", [], [axes := f"{output}/axes"], value_ints=[1])
    yield helper.make_node("Unsqueeze", [name, axes], [cells := f"{output}/cells"])
    for part, values in zip(parts, [*spellings, sorted(MISSING)], strict=True):
        pattern = "|".join(map(_pattern, values)) or r"[^\s\S]"
        yield helper.make_node("RegexFullMatch", [cells], [part], pattern=rf"(?i)\s*({pattern})\s*")
    yield helper.make_node("Concat", parts, [joined := f"{output}/all"], axis=1)
    yield helper.make_node("Cast", [joined], [output], to=TensorProto.FLOAT)


def _pattern(value: str) -> str:
    if value.isascii() and value.isdigit():
        return rf"0*{value}(\.0*)?"
    return r"\s+".join(map(re.escape, value.split())) + r"\.?"


def _name_outputs(graph: onnx.GraphProto, names: list[str], classes: list[str]) -> None:
    taken = {given.name for given in graph.input}
    for index, (output, name) in enumerate(zip(graph.output, names, strict=True)):
        name += "_output" * (name in taken)
        if classes and not index:
            labels = numpy_helper.from_array(np.array(classes, dtype=object), "graph/classes")
            graph.initializer.append(labels)
            graph.node.append(helper.make_node("Gather", [labels.name, output.name], [name]))
            output.type.tensor_type.elem_type = TensorProto.STRING
        else:
            graph.node.append(helper.make_node("Identity", [output.name], [name]))
        output.name = name
