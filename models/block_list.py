"""An editable model's blocks, each with arrays of its own."""

from collections.abc import Callable, Sequence
from typing import Any, Self

from flax import nnx

from lax_linear.models.block import Block
from lax_linear.models.config import LayerConfig
from lax_linear.models.parameters import Builder
from lax_linear.models.runs import one_by_one
from lax_linear.models.stack import BlockStack, Step, create_block, layer_keys, take_layer
from lax_linear.models.updates import detached, tracked


class BlockList(BlockStack):
    """The blocks of an editable model: attribute `layer_i` is layer i's own `Block`, with plain shapes.

    As in a list, blocks may be replaced, deleted and inserted.
    """

    def __init__(self, layers: Sequence[LayerConfig], builder: Builder) -> None:
        self.scans, self.runs, keys = True, (), layer_keys(builder.rngs, len(layers))
        self._assign([create_block(config, builder, take_layer(keys, layer)) for layer, config in enumerate(layers)])

    def __getitem__(self, layer: int) -> Block:
        return self.block(layer)

    def __setitem__(self, layer: int, block: Block) -> None:
        self._edit(lambda blocks: blocks.__setitem__(layer, block))

    def __delitem__(self, layer: int | slice) -> None:
        self._edit(lambda blocks: blocks.__delitem__(layer))

    def insert(self, layer: int, block: Block) -> None:
        self._edit(lambda blocks: blocks.insert(layer, block))

    def append(self, block: Block) -> None:
        self.insert(len(self), block)

    def _edit(self, change: Callable[[list[Block]], None]) -> None:
        blocks = list(self)
        change(blocks)
        self._assign(blocks)

    def _assign(self, blocks: list[Block]) -> None:
        if not blocks or not all(isinstance(block, Block) for block in blocks):
            raise TypeError("a model's blocks must be one or more Blocks; wrap a block's mixer or MLP, or subclass it")
        for name in self.stacks():
            delattr(self, name)
        self.runs = one_by_one(len(blocks))
        for name, block in zip(self.stacks(), blocks, strict=True):
            setattr(self, name, block)

    def locate(self, layer: int) -> tuple[Block, Any]:
        return getattr(self, f"layer_{range(len(self))[layer]}"), None

    def for_decoding(self) -> Self:
        result = detached(self)
        result.copies = nnx.data([])
        return result

    def apply(
        self, step: Step, carry: Any, inputs: Sequence[Any] | None = None, *, scan: bool, inference: bool = False
    ) -> tuple[Any, list]:
        outputs = []
        for block, item in zip(self, [None] * len(self) if inputs is None else inputs, strict=True):
            if self.copies is None:
                carry, output = step(block, carry, item)
            else:
                (carry, output), updates = tracked(step, detached(block), carry, item)
                self._write_back(block, updates)
            outputs.append(output)
        return carry, outputs
