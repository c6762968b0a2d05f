"""Runs a model that is written in ONNX's text form."""

import numpy as np
import onnx
import onnx.parser
from harness import tenure


def saved(text, folder, opset=21):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}, "own" : 1]> {text}')
    onnx.save(model, folder / "model.onnx")
    return model


def arguments(folder, inputs):
    for name, array in inputs.items():
        np.save(folder / f"{name}.npy", array)
    return ("run", folder / "model.onnx", *(f"{name}={folder / name}.npy" for name in inputs), "-o", folder / "out")


def results(folder, inputs, *options):
    return [np.load(folder / "out" / f"{name}.npy") for name in tenure(*arguments(folder, inputs), *options)["outputs"]]
