"""The modules that `fuse` puts in. Pickled models name these classes, so they must not move."""

import torch
from torch import Tensor, nn

from fusedlab import functional
from fusedlab.nn import ActDropout
from fusedlab.ops.checks import write_refusal


class Absorbed(nn.Module):
    """Stands where the dropout stood. Its `p` and its training flag still steer the fused op."""

    p: float
    unbatched_dims = -1  # the rank at which PyTorch takes the first dimension for the channels

    def forward(self, input: Tensor) -> Tensor:
        return input


# Still dropouts to isinstance, so that Monte Carlo dropout and schedules for p find them.
class AbsorbedDropout(Absorbed, nn.Dropout):
    pass


class AbsorbedDropout1d(Absorbed, nn.Dropout1d):
    unbatched_dims = 2


class AbsorbedDropout2d(Absorbed, nn.Dropout2d):
    pass


class AbsorbedDropout3d(Absorbed, nn.Dropout3d):
    unbatched_dims = 4


ABSORBED: dict[type, type[Absorbed]] = {
    nn.Dropout: AbsorbedDropout,
    nn.Dropout1d: AbsorbedDropout1d,
    nn.Dropout2d: AbsorbedDropout2d,
    nn.Dropout3d: AbsorbedDropout3d,
}


class FusedActivation(ActDropout):
    """Stands where the activation stood, and does the dropout's work too."""

    dropout: Absorbed

    def __init__(self, activation: nn.Module, dropout: Absorbed, inplace: bool, save: str) -> None:
        vars(self)["dropout"] = dropout  # not a child: it has its own place in the model
        channelwise = not isinstance(dropout, nn.Dropout)
        super().__init__(activation, dropout.p, inplace, channelwise=channelwise, save=save)
        self.training = activation.training

    @property
    def p(self) -> float:
        return self.dropout.p

    @p.setter
    def p(self, value: float) -> None:
        self.dropout.p = value

    def forward(self, input: Tensor) -> Tensor:
        # A hook that was added since may hand us a view that must not be written.
        is_dense = (
            isinstance(input, Tensor) and input.layout == torch.strided and not input.is_nested
        )
        inplace = self.inplace and is_dense and write_refusal(input) is None
        is_unbatched = is_dense and input.dim() == self.dropout.unbatched_dims
        output = functional.act_dropout(
            input.unsqueeze(0) if is_unbatched else input,
            self.activation,
            self.p,
            self.dropout.training,
            inplace,
            channelwise=self.channelwise,
            save=self.save,
        )
        return output.squeeze(0) if is_unbatched else output
