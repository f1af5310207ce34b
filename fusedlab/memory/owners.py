"""Which storages are weights, gradients and optimizer state."""

import weakref
from collections.abc import Iterable

from torch import Tensor, nn
from torch.optim import Optimizer

from fusedlab.memory.books import Books
from fusedlab.memory.data import Part
from fusedlab.observe import graph, internals
from fusedlab.observe.calls import tensors_in
from fusedlab.observe.places import running_modules


class Owners:
    def __init__(self, books: Books) -> None:
        self.books = books
        self._trained = weakref.WeakValueDictionary[int, Tensor]()
        self._modules = weakref.WeakValueDictionary[int, nn.Module]()

    def see(self, tensor: Tensor) -> None:
        """A call is about to use the tensor."""
        block = self.books.block(tensor)
        if block and isinstance(internals.base_of(tensor), nn.Parameter):
            block.part, block.is_parameter = Part.WEIGHTS, True
            self._see_model()
        if tensor.requires_grad and graph.is_leaf(tensor) and id(tensor) not in self._trained:
            self._trained[id(tensor)] = tensor
            self.assign(tensors_in(tensor.grad), Part.GRADIENTS)

    def after_backward(self, result: object) -> None:
        gradients = [tensor.grad for tensor in self._trained.values() if graph.is_leaf(tensor)]
        self.assign(tensors_in((gradients, result)), Part.GRADIENTS)

    def after_step(self, optimizer: Optimizer) -> None:
        self.assign(tensors_in(list(optimizer.state.values())), Part.OPTIMIZER)

    def assign(self, tensors: Iterable[Tensor], part: Part) -> None:
        for block in filter(None, map(self.books.block, tensors)):
            block.part = block.part or part

    def forget(self) -> None:
        """Python 3.11 can crash if an object dies while weak references to it await collection."""
        self._trained.clear()
        self._modules.clear()

    def _see_model(self) -> None:
        """All of a model takes memory, also what this step does not run."""
        for model in running_modules():
            if id(model) in self._modules:
                return
            self._modules.update({id(module): module for module in model.modules()})
            tensors = (*model.parameters(), *model.buffers())
            self.assign([each for each in tensors if not nn.parameter.is_lazy(each)], Part.WEIGHTS)
