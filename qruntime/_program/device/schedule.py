"""A program as a list of kernels and references, for one kind of step."""

from collections.abc import Callable, Iterable, Iterator

from torch import Tensor

from qruntime._program.device.first_contact import FirstContact
from qruntime._program.device.fusion import Dataflow, Fusion, Rule, Tensors
from qruntime._program.device.references import REFERENCE, reference_of
from qruntime._program.device.step import Step
from qruntime._program.program import Value


class Schedule:
    def __init__(self, flow: Dataflow, rules: Iterable[Rule], first_contact: FirstContact) -> None:
        self.program = program = flow.program
        self.fusions = flow.fusions(rules, lambda node: reference_of([node], program))
        self._choosers = [
            None if each.name == REFERENCE else first_contact.chooser(each, reference_of(each.nodes, program))
            for each in self.fusions
        ]
        last_use = {value: index for index, each in enumerate(self.fusions) for value in each.inputs}
        last_use |= dict.fromkeys(program.outputs.values(), len(self.fusions))
        self._last_use = last_use

    def choices(self, step: Step, tensors: Tensors) -> Iterator[Fusion]:
        """What may run each fusion's nodes. Each must have run before the next is asked for."""
        for fusion, choose in zip(self.fusions, self._choosers, strict=True):
            yield choose(step, tensors) if choose else fusion

    def advance(
        self, index: int, run: Callable[[Step, Tensors], Tensors], step: Step, tensors: dict[Value, Tensor]
    ) -> None:
        """Runs one fusion, and keeps only the tensors that are still needed."""
        tensors.update({value: y for value, y in run(step, tensors).items() if value in self._last_use})
        for value in self.fusions[index].inputs:
            if self._last_use[value] == index:
                del tensors[value]

    def run(self, step: Step, tensors: dict[Value, Tensor]) -> None:
        for index, fusion in enumerate(self.choices(step, tensors)):
            self.advance(index, fusion.run, step, tensors)
