"""Runs a script's Python once under `torch.export`, as a function of flat tensors, and notes all else that it does."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from .._delivery import Delivery
from .._dims import Place
from .._nesting import Outline, take_apart, with_constants
from . import source, varying
from .arguments import Arguments
from .autograd import NeedsGradients, followed_apply
from .effects import Effects, Templates
from .exporting import Exporter, like
from .holders import is_a, is_number
from .numbers import Number, Tape, float_with, followed, followed_math
from .observer import Names, Observer
from .reach import Reach, Seen
from .stand_ins import NeedsMoreInputs, StandIns, can_stand_in
from .watch import plain_torch, unwatched


@dataclasses.dataclass
class Job:
    """What is to be traced."""

    # Takes the arguments by name.
    function: Callable[[dict[str, Any]], Any]
    # Runs first. What it changes holds for the trace alone.
    set_up: Callable[[], Any]
    is_training: bool
    # The objects that the function starts from, and the arguments that are not arrays.
    roots: dict[str, Any]
    constants: dict[str, Any]
    arguments: Outline
    # Of the arrays among the arguments.
    examples: dict[str, torch.Tensor]
    # Those of their axes that are traced as symbols.
    varying: list[Place]
    # The script's tensors that are known so far.
    tensors: list[torch.Tensor]
    layers: Mapping[int, str]
    loose: set[str]
    # Whether each call writes into the script's objects what the code writes.
    keeps_effects: bool
    # The `id` of each tensor that `set_up` changes.
    scratch: set[int] = dataclasses.field(default_factory=set)
    # Whether the function calls `torch.autograd.grad`.
    takes_gradients: bool = False


class Rehearsed(BaseException):
    """Ends a trace whose graph is not wanted."""


class Recording:
    def __init__(self, job: Job) -> None:
        self._job, self.exporter = job, Exporter(job.examples, job.varying, job.is_training or job.takes_gradients)
        self.tape, self.reach = Tape(), Reach(self._show)
        self.observer = Observer(self.reach, self._builtins)
        self.objects = Templates(self.reach, self.tape, "(part) ")
        # By name: the tensors that the graph gives, and those of the results that `objects` makes.
        self.outputs: dict[str, Any] = {}
        self.composed: dict[str, Any] = {}
        # The `id` of each of the script's tensors that has a gradient of the loss.
        self.differentiated: set[int] = set()

    def export(self, is_rehearsal: bool) -> ExportedProgram | None:
        with plain_torch():
            stored = [like(unwatched(it)) for it in self._job.tensors]
        try:
            return self.exporter.export(functools.partial(self._run, is_rehearsal), stored)
        except Rehearsed:
            return None

    def _run(
        self, is_rehearsal: bool, inputs: dict[str, torch.Tensor], tensors: Sequence[torch.Tensor]
    ) -> tuple[torch.Tensor, ...]:
        job, reach = self._job, self.reach
        stored = {id(real): it for real, it in zip(job.tensors, tensors)}
        stored |= {identity: stored[identity].detach().clone() for identity in job.scratch}
        self.stand_ins = StandIns(stored, reach, self.observer)
        try:
            reach.add_root("", job.roots)
            reach.add_root("(argument)", job.constants)
            reach.add_root("F", {"": nn.functional})
            with source.NoteOrigins(job.layers), self.exporter.respelling(stored.values()), self.stand_ins:
                arguments = Arguments(with_constants(job.arguments, job.constants), inputs)
                with self.exporter.guarding.turn(is_scripts=True), self.observer.observing():
                    job.set_up()
                    with self.observer.paused():
                        self._keep_set_up_apart()
                    results = job.function(dict(arguments.by_name))
                self._gather(results, arguments)
                # One may be a buffer that is about to get its new value.
                outputs = tuple(output.clone() for output in self.outputs.values())
        finally:
            reach.undo()
        if is_rehearsal:
            raise Rehearsed
        return outputs

    def _keep_set_up_apart(self) -> None:
        """Such as the weights that `eval()` merges."""
        if changed := self.stand_ins.changed() - self._job.scratch:
            self._job.scratch |= changed
            raise NeedsMoreInputs
        for scope in self.reach.scopes:
            scope.shown |= self.reach.changes(scope, scope.shown)
            mode = scope.children.get("training")
            if mode and not self._job.is_training and scope.shown["training"] is False:
                mode.is_guarded = False

    def _gather(self, results: Any, arguments: Arguments) -> None:
        leaves: dict[str, Any] = {}
        outline = take_apart(results, "", leaves, is_leaf)
        self.result_outputs = [name for name, it in leaves.items() if is_a(it, torch.Tensor)]
        self.delivery = Delivery(outline, arguments.overwritten(leaves), arguments.writes(leaves, is_leaf))
        for name, leaf in leaves.items():
            (self.outputs if is_a(leaf, torch.Tensor) else self.composed)[name] = leaf
        for name, value in self.composed.items():
            self.objects.add(name, value)
        self.effects = Effects(self.reach, self.tape, self.observer.lines, self._job.keeps_effects)
        self.outputs |= self.objects.tensors | self.effects.templates.tensors

    def _show(self, node: Seen) -> Any:
        if self.exporter.differentiates and (apply := followed_apply(node.first)) is not node.first:
            return apply
        if not self._job.loose:
            return node.first
        if is_number(node.first) and node.name in self._job.loose:
            return self.tape.read(node)
        return followed_math(node.first)

    def _builtins(self, names: Names) -> dict[str, Any]:
        found: dict[str, Any] = {}
        if self._job.loose or "num_batches_tracked" in names.attributes:
            found["float"] = float_with(self._float)
        if self._job.varying:
            found |= {"len": varying.length, "isinstance": varying.is_instance}
        return found

    def _float(self, value: Any) -> Any:
        # A batch norm without momentum asks for its count, which only the device knows.
        if (
            is_a(value, torch.Tensor)
            and (node := self.reach.objects.get(id(value)))
            and node.key == "num_batches_tracked"
        ):
            return value.float()
        return followed(float)(value)


def record(job: Job, *, is_rehearsal: bool = False) -> tuple[Recording, Any]:
    """Starts again whenever the code comes upon a tensor of the script's that is no input yet."""
    while True:
        recording = Recording(job)
        try:
            return recording, recording.export(is_rehearsal)
        except NeedsGradients:
            job.takes_gradients = True
        except NeedsMoreInputs:
            known = set(map(id, job.tensors))
            with plain_torch():
                reached = (it.first for it in recording.reach.tensors() if id(it.first) not in known)
                job.tensors += [it for it in reached if can_stand_in(unwatched(it))]


def is_leaf(value: Any) -> bool:
    """Of results: all that an outline cannot hold."""
    is_nested = isinstance(value, tuple | list) or dataclasses.is_dataclass(value)
    is_nested = is_nested or isinstance(value, Mapping) and all(isinstance(key, str) for key in value)
    return type(value) is Number or not (is_nested or value is None or type(value) in (bool, int, float, str))
