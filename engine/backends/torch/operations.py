"""The operations in plain torch, on any device. The tests hold the native path to these."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from engine.backends.torch.attention import StepLayout, attend
from engine.backends.torch.cache import PagedCache
from engine.models.architecture import Activation, Rotary
from engine.models.operations import Index

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}


class TorchOps:
    step: StepLayout  # set before each pass through the network

    def __init__(self, cache: PagedCache) -> None:
        self.cache = cache
        self._frequencies: dict[Rotary, Tensor] = {}

    def place(self, tensor: Tensor) -> Tensor:
        # A copy, so that the server does not depend on the mapped file staying as it is.
        return tensor.detach().to(self.cache.device, self.cache.dtype, copy=True).contiguous()

    def matrix(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: Activation | None = None,
        gated: bool = False,
    ) -> "TorchMatrix":
        return TorchMatrix(
            self, self.place(weight), None if bias is None else self.place(bias), activation, gated
        )

    def table(self, weight: Tensor) -> "TorchMatrix":
        return self.matrix(weight)

    def norm(
        self, weight: Tensor, bias: Tensor | None, epsilon: float, center: bool
    ) -> Callable[[Tensor], Tensor]:
        width = len(weight)
        scale = self.place(weight)
        shift = None if bias is None else self.place(bias)

        def normalize(x: Tensor) -> Tensor:
            slices = x.unflatten(1, (-1, width))
            if center:
                return functional.layer_norm(slices, (width,), scale, shift, epsilon).flatten(1)
            return functional.rms_norm(slices, (width,), scale, epsilon).flatten(1)

        return normalize

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return a + b

    def split(self, x: Tensor, widths: Sequence[int]) -> Sequence[Tensor]:
        return x.split_with_sizes(list(widths), dim=1)

    def angles(self, rotary: Rotary) -> Tensor:
        if rotary not in self._frequencies:
            self._frequencies[rotary] = torch.tensor(rotary.frequencies, device=self.cache.device)
        angles = self.step.positions[:, None].float() * self._frequencies[rotary]
        return (torch.cat([angles.cos(), angles.sin()], dim=1) * rotary.scale).to(self.cache.dtype)

    def rotate(self, heads: Tensor, head_width: int, angles: Tensor) -> Tensor:
        cosines, sines = angles[:, None].chunk(2, dim=2)
        pairs = cosines.shape[2]
        a, b, rest = heads.unflatten(1, (-1, head_width)).tensor_split((pairs, 2 * pairs), dim=2)
        rotated = [torch.addcmul(a * cosines, b, sines, value=-1), torch.addcmul(b * cosines, a, sines), rest]
        return torch.cat(rotated, dim=2).flatten(1)

    def attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, layer: int, window: int | None, scale: float
    ) -> Tensor:
        self.cache.store(layer, self.step.slots, keys, values)
        return attend(self.cache.layers[layer], self.step, queries, window, scale)

    def keep_sampled(self, x: Tensor) -> Tensor:
        return x.index_select(0, self.step.sampled)


def product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not x.is_cpu or x.dtype != torch.float32:
        return functional.linear(x, weight, bias)
    # Given few rows, MKL may use one thread and repack the weights. A batch of slices avoids both.
    slices = math.gcd(len(weight), torch.get_num_threads())
    sliced = torch.bmm(weight.view(slices, -1, weight.shape[1]), x.T.expand(slices, -1, -1))
    y = sliced.flatten(0, 1).T.contiguous()  # [rows, outputs]
    return y if bias is None else y + bias


@dataclass(frozen=True)
class TorchMatrix:
    ops: TorchOps
    weight: Tensor
    bias: Tensor | None
    activation: Activation | None
    gated: bool

    def __call__(self, x: Tensor, /, residual: Tensor | None = None) -> Tensor:
        y = product(x, self.weight, self.bias)
        if self.activation and self.gated:
            gates, y = y.chunk(2, dim=1)
            y = ACTIVATIONS[self.activation](gates) * y
        elif self.activation:
            y = ACTIVATIONS[self.activation](y)
        return y if residual is None else y + residual

    def embed(self, index: Index, scale: float = 1.0) -> Tensor:
        step = self.ops.step
        return self.weight.index_select(0, step.tokens if index == "token" else step.positions) * scale
