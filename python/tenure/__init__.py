"""Run and train PyTorch models on any GPU, in memory that is known before the run and never grows."""

from . import errors
from ._features import Features, load_features
from ._model import Model, compile, load
from ._native import Plan, __version__
from ._trainer import Trainer
from .errors import BudgetError, DeviceError, Error, FileError, InputError, TraceError

__all__ = [
    "BudgetError",
    "DeviceError",
    "Error",
    "Features",
    "FileError",
    "InputError",
    "Model",
    "Plan",
    "TraceError",
    "Trainer",
    "__version__",
    "compile",
    "errors",
    "load",
    "load_features",
]
