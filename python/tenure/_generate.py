"""Text from a language model."""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from numbers import Integral
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._choices import Precision, Target, choices
from ._progress import task
from ._signals import signals_deferred
from .errors import InputError

# A user's message, or a conversation as transformers takes it: [{"role": "user", "content": "Hello"}].
Prompt = str | Sequence[Mapping[str, str]]


class Sampling(NamedTuple):
    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    seed: int | None


class Generator:
    """A language model that stays on the device: `hf:OWNER/REPO`, a folder with such files, or an artifact.

    It keeps its cache from one prompt to the next, so a conversation's earlier turns do not run again. It is compiled
    and takes its memory at the first prompt, or when `plan` is read.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        context: int | None = None,
        budget: str | float | None = None,
        precision: Precision = "f32",
        target: Target = "device",
        device: str | int | None = None,
        tune: bool = False,
    ) -> None:
        check_counts(context=context)
        with task("fetching the model"):
            self._native = _native.Generator(
                os.fspath(model), context, choices(budget, precision, target, device, tune)
            )
        # Stands for the reply that the device is computing.
        self._turn, self._lock = object(), threading.Lock()

    @property
    def plan(self) -> _native.Plan:
        """That of one token, whose memory is all that the model takes."""
        with task("loading the model"):
            return self._native.load()

    def generate(
        self,
        prompt: Prompt,
        *,
        system: str | None = None,
        raw: bool = False,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
    ) -> Reply:
        """Begins a reply, which is computed as it is read. What is not given is as the model's authors set it."""
        check_counts(max_tokens=max_tokens, top_k=top_k, seed=seed)
        sampling = Sampling(max_tokens, temperature, top_k, top_p, seed)
        with self._lock, task("loading the model"):
            counts, self._turn = self._native.begin(for_native(prompt, system, raw), sampling), object()
            return Reply(self, *counts)

    def tokens(self, prompt: Prompt, *, system: str | None = None, raw: bool = False) -> list[int]:
        """The ids that the model reads for a prompt."""
        return self._native.tokens(for_native(prompt, system, raw))

    def scores(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        """Each id's score as the token after these: its logit, under the model's repetition penalty."""
        return np.array(self._native.scores(tokens), np.float32)


class Reply(Iterator[str]):
    """Gives the pieces of a reply's text as they come, each of whole characters."""

    def __init__(self, generator: Generator, prompt_tokens: int, cached_tokens: int) -> None:
        self._generator: Generator | None = generator
        self._turn = generator._turn
        self.prompt_tokens = prompt_tokens
        # Those of the prompt that an earlier reply had left in the cache.
        self.cached_tokens = cached_tokens
        # So far. The ids include the end token.
        self.text = ""
        self.tokens: list[int] = []
        # At the end: "end_token", "max_tokens" or "context".
        self.ending: str | None = None

    def __next__(self) -> str:
        while generator := self._generator:
            with generator._lock, signals_deferred():
                if generator._turn is not self._turn:
                    raise InputError("a newer prompt has taken this reply's place; read a reply before the next prompt")
                piece, token, self.ending = generator._native.advance()
                self.text += piece
                self.tokens += [] if token is None else [token]
                # A reply that is kept must not keep the device's memory.
                self._generator = None if self.ending else generator
            if self.ending == "context":
                warnings.warn("the reply is cut short, since the context is full; give a larger context", stacklevel=2)
            if piece:
                return piece
        raise StopIteration


def generate(
    model: str | os.PathLike[str],
    prompt: Prompt,
    *,
    system: str | None = None,
    raw: bool = False,
    max_tokens: int | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    context: int | None = None,
    budget: str | float | None = None,
    precision: Precision = "f32",
    target: Target = "device",
    device: str | int | None = None,
    tune: bool = False,
) -> Reply:
    """Loads a model for one reply: `for piece in tenure.generate("hf:OWNER/REPO", "Hello"): ...`"""
    generator = Generator(
        model, context=context, budget=budget, precision=precision, target=target, device=device, tune=tune
    )
    return generator.generate(
        prompt,
        system=system,
        raw=raw,
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
    )


def check_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and not (isinstance(count, Integral) and 0 <= count < 2**64):
            raise InputError(f"{name} is {count!r}; give a whole number that is not negative")


def for_native(prompt: Prompt, system: str | None, raw: bool) -> str | list[tuple[str, str]]:
    if raw:
        if not isinstance(prompt, str) or system is not None:
            raise InputError("raw=True continues one text; give a string, and no system message")
        return prompt
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not isinstance(messages, Sequence) or not all(map(is_message, messages)):
        raise InputError(
            'a prompt is a string, or a list of messages with just these keys: {"role": "user", "content": "Hello"}'
        )
    return [*([] if system is None else [("system", system)]), *((it["role"], it["content"]) for it in messages)]


def is_message(it: object) -> bool:
    return (
        isinstance(it, Mapping)
        and set(it) == {"role", "content"}
        and all(isinstance(text, str) for text in it.values())
    )
