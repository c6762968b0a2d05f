"""Run and train PyTorch models on any GPU, in memory that is known before the run and never grows."""

from . import errors
from ._embed import Embedded, embed
from ._features import Features, load_features
from ._generate import Generator, Reply, generate
from ._model import Model, compile, load
from ._native import Plan, __version__
from ._plan import plan
from ._trainer import Trainer
from .errors import BudgetError, DeviceError, Error, FileError, InputError, TraceError

__all__ = [
    "BudgetError",
    "DeviceError",
    "Embedded",
    "Error",
    "Features",
    "FileError",
    "Generator",
    "InputError",
    "Model",
    "Plan",
    "Reply",
    "TraceError",
    "Trainer",
    "__version__",
    "compile",
    "embed",
    "errors",
    "generate",
    "load",
    "load_features",
    "plan",
]
