"""The exceptions that Tenure raises."""

from __future__ import annotations


class Error(Exception):
    """The base of all of Tenure's exceptions."""


class TraceError(Error):
    """The model does something that cannot be compiled."""


class BudgetError(Error, MemoryError):
    """No plan fits. `min_budget_bytes` is a budget that can be met, where one is known."""

    def __init__(self, message: str, min_budget_bytes: int | None = None) -> None:
        super().__init__(message)
        self.min_budget_bytes = min_budget_bytes


class InputError(Error, ValueError):
    """The names, shapes, types or values of a call's arguments do not suit the model."""


class FileError(Error, OSError):
    """A model, an artifact or a feature store cannot be read or written."""


class DeviceError(Error, RuntimeError):
    """The device or its driver failed."""


class NoAdapterError(DeviceError):
    """There is no GPU driver, or none of the given name."""


class MissingFeatureError(DeviceError):
    """The model was compiled for a device that has something which this one lacks."""


class OutOfMemoryError(DeviceError, MemoryError):
    """The device has less free memory than the plan needs."""


class DeviceLostError(DeviceError):
    """The driver was reset. Compile or load the model again."""
