"""A graph, and the graphs of its derivatives."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from ... import _native

GRADIENT = "gradient:"


class Stage:
    """A piece's forward pass, or the backward pass of another stage together with all that it needs of that one."""

    def __init__(
        self,
        graph: _native.Graph,
        parameters: frozenset[str],
        wrt: Sequence[str],
        seeds: Sequence[str] = (),
        before: Stage | None = None,
    ) -> None:
        """`wrt` are the inputs and parameters that need gradients. They end with the `seeds`, the inputs that take the
        gradients of the results of the stage before."""
        self.graph, self.parameters, self.wrt, self.seeds, self._before = graph, parameters, wrt, seeds, before
        outputs = graph.outputs()
        self.results = [name for name in outputs if name.startswith(GRADIENT) or not before]
        self.unwanted = [name for name in outputs if before and not name.startswith(GRADIENT)]
        # Whether another takes all its sizes now.
        self.is_replaced = False
        self._backward: dict[tuple[str, ...], Stage] = {}

    @property
    def root(self) -> Stage:
        return self._before.root if self._before else self

    def backward(self, results: Collection[str]) -> Stage:
        """For gradients of these results alone."""
        if (key := tuple(results)) not in self._backward:
            seeds = [f"{GRADIENT}{len(self.wrt)} {name}" for name in key]
            graph = self.graph.pullback(list(zip(key, seeds)), self.wrt)
            self._backward[key] = Stage(graph, self.parameters, [*self.wrt, *seeds], seeds, self)
        return self._backward[key]
