"""FP8 releases: a float8_e4m3fn tensor `x` is multiplied, block by block, by `x_scale_inv`.

Our kernels join and reorder the rows of several such tensors, so their blocks need not line up with ours. Where they
do not, our blocks are narrower and repeat the scales. No value is rounded again.
"""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lax_linear._ops.quantized import BLOCK
from lax_linear.models.checkpoints.architectures.fields import Fields
from lax_linear.models.checkpoints.tensors import Region, Shape
from lax_linear.models.checkpoints.weight_map import BoundLink
from lax_linear.models.config import Config
from lax_linear.models.quantized import Quantization, QuantizedKernelConfig
from lax_linear.models.spec import LARGEST_SIZE

SCALE_SUFFIX, SETTINGS = "_scale_inv", "quantization_config"
# Other kernels are small, or are not read through a product.
_KEPT = ("proj.kernel", "in_kernel", "out_kernel")
_HEAD_BLOCK = "prediction_head.block"


def file_block(values: Mapping[str, Any]) -> tuple[int, int]:
    """The rows and columns of a file's blocks. Raises for any other kind of quantisation."""
    outer = Fields(values)
    outer.require(quantization=None)
    f = outer.nested(SETTINGS)
    if f.values and f.get("quant_method") != "fp8":
        raise f.refuse("quant_method", "'fp8', the only kind of quantised weights that can be read")
    f.require(fmt="e4m3", expert_dtype="fp8")
    match f.get("weight_block_size") or list(BLOCK):  # Without blocks a tensor has one scale, which fills any.
        case [int(rows), int(columns)] if 0 < rows <= LARGEST_SIZE and 0 < columns <= LARGEST_SIZE:
            return rows, columns
    raise f.refuse("weight_block_size", "a pair of sizes")


def scale_shape(shape: Shape, block: Sequence[int]) -> Shape:
    return (*shape[:-2], *(-(-size // step) for size, step in zip(shape[-2:], block, strict=True)))


def widened_region(values: np.ndarray, scales: np.ndarray, block: Sequence[int], region: Region) -> np.ndarray:
    """`values`, this region of a tensor [...,rows,columns] with these `scales`, multiplied out in float32."""
    *stack, rows, columns = region
    down, across = (np.arange(a.start, a.stop) // step for a, step in zip((rows, columns), block, strict=True))
    return values.astype(np.float32) * scales[*stack].astype(np.float32)[..., down, :][..., across]


def quantized_kernels(config: Config) -> dict[str, QuantizedKernelConfig]:
    """By the name of the tensor that each stands in for."""
    blocks = {f"layers.{index}": layer for index, layer in enumerate(config.layers)}
    return {
        f"{block}.{kernel.name}": kernel
        for block, layer in (blocks | {_HEAD_BLOCK: config.prediction_layer}).items()
        for kernel in (layer.quantization.kernels if layer and layer.quantization else ())
    }


def with_kernels(config: Config, kernels: Mapping[str, QuantizedKernelConfig]) -> Config:
    """The inverse of `quantized_kernels`."""
    by_block: dict[str, list[QuantizedKernelConfig]] = {}
    for name, kernel in kernels.items():
        by_block.setdefault(name.removesuffix(f".{kernel.name}"), []).append(kernel)
    found = {name: Quantization(kernels=own) for name, own in by_block.items()}
    head = config.prediction_head and dataclasses.replace(config.prediction_head, quantization=found.get(_HEAD_BLOCK))
    layers = [found.get(f"layers.{n}") for n in range(config.num_layers)]
    return dataclasses.replace(config, quantization=layers, prediction_head=head)


class ScaledLink(NamedTuple):
    """The link of a kernel, of whose sources the `scaled` ones are FP8 in blocks of `block`."""

    link: BoundLink
    scaled: Collection[str]
    block: tuple[int, int]

    def scale_shapes(self) -> dict[str, Shape]:
        shapes = self.link.source_shapes
        return {name: scale_shape(shape, self.block) for name, shape in shapes.items() if name in self.scaled}

    def _scale_rows(self) -> np.ndarray:
        """For each of our columns, its row among the sources' joined scales, or −1."""
        parts, start = [], 0
        for name, shape in self.link.source_shapes.items():
            matrix, row = np.divmod(np.arange(math.prod(shape[:-1])), shape[-2])
            own = start + matrix * -(-shape[-2] // self.block[0]) + row // self.block[0]
            parts.append(own if name in self.scaled else np.full_like(own, -1))
            start = int(own[-1]) + 1 if name in self.scaled else start
        return np.concatenate(parts)[self.link.row_numbers()]

    def kernel_config(self) -> QuantizedKernelConfig | None:
        """How the kernel is kept in FP8. None if it must be widened: its FP8 columns do not come first, say."""
        if not self.link.name.startswith(("layers.", _HEAD_BLOCK)) or not self.link.name.endswith(_KEPT):
            return None
        rows = self._scale_rows().reshape(-1, self.link.shape[-1])
        count = int((rows[0] >= 0).sum())
        if (rows[:, :count] < 0).any() or (rows[:, count:] >= 0).any() or (len(rows) > 1 and count < rows.shape[1]):
            return None
        changes = np.flatnonzero(np.diff(rows[:, :count]).any(0)) + 1
        block = self.block[1], math.gcd(self.block[0], *changes.tolist())
        name = self.link.name.split(".", 2)[2]
        return QuantizedKernelConfig(name=name, block=block, plain_columns=rows.shape[1] - count)

    def scales(self, kernel: QuantizedKernelConfig, read: Callable[[str], np.ndarray]) -> np.ndarray:
        """Ours, from those that `read` gives for each source."""
        joined = np.concatenate([read(name).reshape(-1, shape[-1]) for name, shape in self.scale_shapes().items()])
        columns = slice(0, self.link.shape[-1] - kernel.plain_columns, kernel.block[1])
        return joined[self._scale_rows()[..., columns]].swapaxes(-1, -2)

    def scales_apart(self, kernel: QuantizedKernelConfig, scales: np.ndarray) -> dict[str, np.ndarray]:
        """The inverse of `scales`."""
        rows, shapes = self._scale_rows()[..., : self.link.shape[-1] - kernel.plain_columns], self.scale_shapes()
        by_column = scales.swapaxes(-1, -2)[..., np.arange(rows.shape[-1]) // kernel.block[1], :]
        joined = np.empty((rows.max() + 1, by_column.shape[-1]), scales.dtype)
        joined[rows] = by_column
        if kernel.block[0] != self.block[1] or not np.array_equal(joined[rows], by_column, equal_nan=True):
            raise ValueError(f"the blocks of {self.link.name} do not fit this layout; load it with quantized=False")
        pieces = np.split(joined, np.cumsum([math.prod(shape[:-1]) for shape in shapes.values()])[:-1])
        return {name + SCALE_SUFFIX: a.reshape(shapes[name]) for name, a in zip(shapes, pieces, strict=True)}
