"""The mixture-of-experts block."""

from collections.abc import Sequence
from functools import partial

from isoserve.backends.operations import Activation, Linear, Norm, Operations, Routing, Tensor
from isoserve.models.layers.decoder import MlpBlock
from isoserve.models.layers.mlp import MLP_NAMES
from isoserve.weights.loader import Loader

Expert = tuple[Linear, Linear]


def load_experts(
    loader: Loader,
    name: str,
    *,
    width: int,
    inner: int,
    count: int,
    names: Sequence[str] = MLP_NAMES,
    activation: Activation = "silu",
) -> list[Expert]:
    """Load experts whose modules have these `names`: a gate, up and down, or only the last two.

    A checkpoint may instead stack all the experts, in `{name}.gate_up_proj` and `{name}.down_proj`.
    Qwen3-VL's stacks hold each matrix transposed.
    """
    *first, down = names
    gated, stacked_name = len(first) == 2, "gate_up_proj" if len(first) == 2 else "up_proj"
    shapes = [loader.tensors.shape_of(f"{name}.{stack}") for stack in ("gate_up_proj", "down_proj")]
    is_transposed = shapes == [(count, width, 2 * inner), (count, inner, width)]
    read = partial(loader.transposed_projection if is_transposed else loader.projection, bias=False)
    stacked = loader.tensors.unstack(f"{name}.{stacked_name}", f"{name}.{{}}.{stacked_name}", count)
    loader.tensors.unstack(f"{name}.down_proj", f"{name}.{{}}.{down}", count)

    def load_expert(index: int) -> Expert:
        modules = [f"{name}.{index}.{part}" for part in first]
        if stacked and gated:
            halves = read(f"{name}.{index}.{stacked_name}", 2 * inner, width).split(inner, inner)
            parts = [half.named(module) for half, module in zip(halves, modules, strict=True)]
        else:
            parts = loader.projections(dict.fromkeys(modules, inner), width)
        return (
            loader.fuse(parts, gated=gated, activation=activation, stack=True),
            loader.fuse([read(f"{name}.{index}.{down}", width, inner)]),
        )

    return loader.repeated(count, load_expert)


class MixtureOfExperts:
    """A router and `count` MLPs, of which it picks a few for each token. `shared` runs for all."""

    def __init__(
        self,
        loader: Loader,
        name: str,
        *,
        width: int,
        inner: int,
        count: int,
        routing: Routing,
        names: Sequence[str] = MLP_NAMES,
        activation: Activation = "silu",
        router: str = "gate",
        shared: MlpBlock | None = None,
    ) -> None:
        self.router, self.routing, self.shared = (
            loader.router(f"{name}.{router}", count, width),
            routing,
            shared,
        )
        self.experts = load_experts(
            loader,
            f"{name}.experts",
            width=width,
            inner=inner,
            count=count,
            names=names,
            activation=activation,
        )

    def __call__(self, ops: Operations, x: Tensor, norm: Norm | None) -> Tensor:
        residual = self.shared(ops, x, norm) if self.shared else x
        logits = ops.linear(x, self.router, norm=norm)
        return ops.experts(x, logits, self.experts, self.routing, norm=norm, residual=residual)
