"""Classes that exist only so that old pickles of fused models open. They must not move.

In such a model, the activation module also applies the dropout, and the dropout module is a no-op.
"""

from torch import Tensor, nn

from fusedlab import functional
from fusedlab.nn import ActDropout
from fusedlab.ops.dispatch import why_not_writable
from fusedlab.ops.layout import is_dense


class Absorbed(nn.Module):
    """Replaces the dropout. Its `p` and its training flag still control the fused op."""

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


class FusedActivation(ActDropout):
    """Replaces the activation, and applies the dropout too."""

    dropout: Absorbed  # not a child: it has its own place in the model

    @property
    def p(self) -> float:
        return self.dropout.p

    @p.setter
    def p(self, value: float) -> None:
        self.dropout.p = value

    def forward(self, input: Tensor) -> Tensor:
        # A hook that was added since may hand us a view that must not be written.
        dense = isinstance(input, Tensor) and is_dense(input)
        inplace = self.inplace and dense and why_not_writable(input) is None
        is_unbatched = dense and input.dim() == self.dropout.unbatched_dims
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
