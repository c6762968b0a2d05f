"""One trace of a module: its graph, what that depends on, and what a run leaves behind in the script."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from .. import _trace
from .._arrays import LONG_NAMES, Packed
from .._dims import Sizing
from .._trace import Values
from . import gradients, missing_gradients, source
from .guards import Guards
from .holders import are_equal, is_number
from .lower import Lowered
from .mirror import NOT_SENT, Mirror
from .numbers import Number, value_of
from .reach import Seen
from .recipe import Procedure, Recipe
from .recording import Recording
from .sharing import refuse_overlaps
from .value import number_name
from .watch import Watch, plain_torch, present, unwatched

# The slot from which all of a run's random numbers follow.
RANDOM_KEY = "random.runs"


class Trace(_trace.Trace):
    def __init__(
        self,
        sizing: Sizing,
        recording: Recording,
        lowered: Lowered,
        places: Mapping[str, Seen],
        recipe: Recipe | None,
        mirror: Mirror,
        loose: set[str],
    ) -> None:
        """`places` has the script's tensors that the code has used. `loose` gains the names of values that change."""
        super().__init__(sizing, lowered.graph, recording.delivery, lowered.least_batch)
        self.result_outputs = list(recording.result_outputs)
        # A write to an argument may need the objects' tensors too.
        if not self.delivery.writes:
            self.result_outputs += recording.objects.tensors
        self.parameters, self._numbers = lowered.parameters, lowered.numbers
        self._places, self._mirror, self._loose = places, mirror, loose
        self._tape, self._effects = recording.tape, recording.effects
        self._objects, self.composed = recording.objects, recording.composed
        self._differentiated = [name for name, it in places.items() if id(it.first) in recording.differentiated]
        # The tensors that a step gives no gradient although PyTorch would: of those, and behind the arguments.
        self._left_out: list[torch.Tensor] = []
        self._behind_arguments: list[torch.Tensor] = []
        self._optimizer = recipe and recipe.optimizer
        self._guards = Guards(recording.reach, recording.effects, loose)
        self._updates, self.trained = None, list[str]()
        self._own = self._present_tensors()
        if recipe:
            self._updates = Procedure(recipe, self.graph, {name: self._own[name] for name in self.parameters})
            self.graph, self.trained = self._updates.graph, self._updates.trained
        self._draws = RANDOM_KEY in self.graph.changed()
        self._changed = frozenset(self.graph.changed()) - {RANDOM_KEY}
        compiled_in = {
            *lowered.constants,
            *(name for name, it in places.items() if id(it.first) in recording.stand_ins.read),
        }
        with plain_torch():
            self._signatures = {name: self._signature(it.value) for name, it in places.items()}
            self._values = {name: present(places[name].value).clone() for name in compiled_in}
        self.counters = {
            it.name
            for it, new in self._effects.overwritten()
            if it.is_guarded
            and is_number(it.first)
            and is_number(value_of(new))
            and not are_equal(it.first, value_of(new))
        }
        self._checked_at: tuple[int, int] | None = None
        self._was_looked_at, self._replacements = True, 0
        self._tensors: dict[str, torch.Tensor] | None = None
        self._state: dict[str, torch.Tensor] | None = None
        self._refuse_what_is_lost()
        if self._updates:
            self.parameters = self.parameters | self._updates.types(self.parameters)

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        """The optimiser's state is made when this is first asked for, which planning alone never does."""
        if self._tensors is None:
            if self._updates:
                self._updates.objection(self._own, True)
            self._join_tensors()
        return self._tensors or {}

    @property
    def is_plain(self) -> bool:
        """Whether the graph takes and gives nothing but the caller's arrays."""
        return not (self._tape.entries or self._effects.templates.tensors)

    def state_in_python(self) -> str | None:
        """The name of an attribute or a variable that each call reads, and changes for the next."""
        used = [self._tape.entries[at].sources for at in (*self._tape.conditions, *(at for at, _ in self._numbers))]
        needed = {self._places[name] for name in (*self.parameters, *self._values)}
        for node, value in self._effects.overwritten():
            evolves = type(value) is Number and node in self._tape.entries[value.position].sources
            if node in needed or evolves and any(node in sources for sources in used):
                return node.name
        return None

    def objection(self) -> str | None:
        if objection := self._guards.objection() or self._tape.objection():
            return objection
        if self._guards.replacements != self._replacements:
            self._replacements, self._own, self._state = self._guards.replacements, self._present_tensors(), None
        is_in_doubt = self._checked_at != (Watch.looks, self._replacements)
        self._was_looked_at |= is_in_doubt
        if is_in_doubt and (objection := self._tensor_objection()):
            return objection
        if self._updates and (objection := self._updates.objection(self._own, is_in_doubt)):
            return objection
        self._join_tensors()
        return None

    def admit(self, arrays: Mapping[str, Any]) -> None:
        super().admit(arrays)
        if self._updates:
            self._updates.admit()
            given = {name: it for name, it in arrays.items() if isinstance(it, torch.Tensor) and it.requires_grad}
            self._behind_arguments = self._weights_behind(given)

    def before_run(self) -> Values:
        key = [(RANDOM_KEY, (np.array(drawn_key()), "i32"))] if self._draws else []
        if self._was_looked_at and self._updates:
            self._updates.clear_gradients()
        is_watched = self._mirror.send(self.tensors, key)
        if self._was_looked_at:
            self._mirror.mark_trained(self.trained)
        self._checked_at, self._was_looked_at = (Watch.looks, self._replacements) if is_watched else None, False
        inputs = [
            (number_name(count), (np.array(self._tape.values[position], LONG_NAMES[dtype]), dtype))
            for count, (position, dtype) in enumerate(self._numbers)
        ]
        return inputs + (self._updates.inputs() if self._updates else [])

    def after_run(self, outputs: Mapping[str, Packed]) -> None:
        self._mirror.note_changes(self._changed)
        if outputs and self._updates:
            self._updates.count_step()
        if outputs and self._optimizer:
            missing_gradients.note_step(self._optimizer, self._left_out + self._behind_arguments)
        if outputs:
            self._effects.apply(outputs)

    def objects(self, outputs: Mapping[str, Packed]) -> dict[str, Any]:
        is_wanted = self.composed and self._objects.tensors.keys() <= outputs.keys()
        return self._objects.filled(self.composed, outputs) if is_wanted else {}

    def _means_the_same(self, name: str, other: Trace) -> bool:
        return super()._means_the_same(name, other) and self._own.get(name) is other._own.get(name)

    def _present_tensors(self) -> dict[str, torch.Tensor]:
        return {(name if name in self.parameters else NOT_SENT + name): it.value for name, it in self._places.items()}

    def _join_tensors(self) -> None:
        """The mirror binds them again only when it is given another dict."""
        state = self._updates.state if self._updates else self._own
        if state is not self._state:
            self._state, self._tensors = state, self._own | state

    def _signature(self, tensor: torch.Tensor) -> tuple[Any, ...]:
        tensor = unwatched(tensor)
        return tensor.shape, tensor.dtype, tensor.device, tensor.layout, bool(self._updates) and tensor.requires_grad

    def _tensor_objection(self) -> str | None:
        with plain_torch():
            for name, node in self._places.items():
                if self._signature(node.value) != self._signatures[name]:
                    return f"`{name}` has another shape, type or `requires_grad`"
            changed = [name for name, it in self._values.items() if not it.equal(present(self._places[name].value))]
        self._loose.update(changed)
        if changed:
            return f"`{changed[0]}` has changed, and the code needs its values"
        self._refuse_what_is_lost()
        return None

    def _refuse_what_is_lost(self) -> None:
        tensors = {name: node.value for name, node in self._places.items()}
        with plain_torch():
            for name in tensors if self._updates else ():
                if unwatched(tensor := tensors[name]).requires_grad:
                    gradients.refuse_hooks(f"`{name}`", tensor._backward_hooks, tensor._post_accumulate_grad_hooks)
            if self._changed:
                refuse_overlaps({name: unwatched(it) for name, it in tensors.items()}, self._changed)
        untrained = set(self._differentiated) - set(self._updates.weights if self._updates else ())
        self._left_out = self._weights_behind({name: tensors[name] for name in untrained})

    def _weights_behind(self, tensors: Mapping[str, torch.Tensor]) -> list[torch.Tensor]:
        """Those that PyTorch's backward would reach through these tensors, and that a step does not."""
        groups = self._optimizer.param_groups if self._optimizer and tensors else []
        own, found = {id(it) for group in groups for it in group["params"]}, []
        for name, tensor in tensors.items():
            with plain_torch():
                history = unwatched(tensor).grad_fn
            found += (weights := gradients.leaves(history) if history else [tensor])
            if not own.isdisjoint(map(id, weights)):
                raise source.refusal(
                    f"`{name}` comes from a weight of the optimiser's, and a step's gradients do not leave the step\n"
                    "  compute it in `forward` or in the loss, or detach it"
                )
        return found


def drawn_key() -> int:
    """From torch's generator, so that seeding it and restoring its state do what they do in PyTorch."""
    return int(torch.randint(2**31 - 1, (), device="cpu"))
