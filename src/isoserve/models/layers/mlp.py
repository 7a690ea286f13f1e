"""The dense MLP blocks."""

from collections.abc import Sequence

from isoserve.backends.operations import Activation, Norm, Operations, Tensor
from isoserve.models.layers.decoder import project_and_add
from isoserve.weights.loader import Loader

MLP_NAMES = ("gate_proj", "up_proj", "down_proj")


class GatedMlp:
    """Computes `down(activation(gate(x)) * up(x))`.

    `names` are the checkpoint's for those three modules, or for two if one holds the gate and then up.
    """

    def __init__(
        self,
        loader: Loader,
        name: str,
        *,
        width: int,
        inner: int,
        bias: bool,
        activation: Activation = "silu",
        names: Sequence[str] = MLP_NAMES,
        post_norm: Norm | None = None,
        residual_scale: float = 1.0,
    ) -> None:
        *first, down = (f"{name}.{part}" for part in names)
        if len(first) == 1:
            halves = loader.projection(first[0], 2 * inner, width, bias=bias).split(inner, inner)
            self.gate_up = loader.fuse(halves, gated=True, activation=activation)
        else:
            self.gate_up = loader.linear(
                dict.fromkeys(first, inner), width, bias=bias, gated=True, activation=activation
            )
        self.down = loader.linear({down: width}, inner, bias=bias)
        self.post_norm, self.residual_scale = post_norm, residual_scale

    def __call__(self, ops: Operations, x: Tensor, norm: Norm | None) -> Tensor:
        hidden = ops.linear(x, self.gate_up, norm=norm)
        return project_and_add(ops, hidden, self.down, self.post_norm, x, self.residual_scale)


class Mlp:
    """Computes `down(activation(up(x)))`, with no gate. `names` are the checkpoint's for the two modules."""

    def __init__(
        self,
        loader: Loader,
        name: str,
        *,
        width: int,
        inner: int,
        bias: bool,
        activation: Activation,
        names: Sequence[str] = MLP_NAMES[1:],
    ) -> None:
        self.up = loader.linear({f"{name}.{names[0]}": inner}, width, bias=bias, activation=activation)
        self.down = loader.linear({f"{name}.{names[1]}": width}, inner, bias=bias)

    def __call__(self, ops: Operations, x: Tensor, norm: Norm | None) -> Tensor:
        return ops.linear(ops.linear(x, self.up, norm=norm), self.down, residual=x)
