"""A model's blocks, stacked where the layers repeat so that one scan runs them."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from lax_linear.models.block import Block
from lax_linear.models.config import LayerConfig
from lax_linear.models.experts import MoE
from lax_linear.models.mixers.base import Mixer
from lax_linear.models.parameters import Builder
from lax_linear.models.runs import Run as Run  # Released programs import it from here.
from lax_linear.models.runs import find_runs, one_by_one
from lax_linear.models.updates import Updates, apply_updates, detached, tracked, warning_when_written
from lax_linear.pallas_kernels.target import current_target

# (block, carry, the layer's own input) to (carry, the layer's own output).
Step = Callable[[Block, Any, Any], tuple[Any, Any]]

# A parameter counts as small up to this many bytes a layer, and this share of its block.
_SMALL_BYTES, _SMALL_SHARE = 2**20, 1 / 32

_ONLY_A_COPY = "model.blocks[i] is a copy, so this does not change the model; create or load it with editable=True"


class BlockStack(nnx.Module):
    """Attribute `layer_i` is a `Block` whose parameters lead with an axis over layer i and its repeats."""

    # Set by `for_decoding`: for each layer and each of its block's arrays, a copy or None.
    copies: list[list[jax.Array | None]] | None = None

    def __init__(self, layers: Sequence[LayerConfig], builder: Builder, scan_layers: bool) -> None:
        self.scans, self.runs = scan_layers, find_runs(layers) if scan_layers else one_by_one(len(layers))
        keys = layer_keys(builder.rngs, len(layers))
        for name, stack in self.stacks().items():
            own_keys = {stream: own[stack.start : stack.stop : stack.step] for stream, own in keys.items()}
            setattr(self, name, jax.vmap(functools.partial(create_block, layers[stack.start], builder))(own_keys))

    @staticmethod
    def of(blocks: Sequence[Block], scan_layers: bool) -> "BlockStack":
        """Copies of these blocks, stacked."""
        result = _without_blocks(BlockStack)
        result.scans = scan_layers
        result.runs = find_runs(list(map(jax.tree.structure, blocks))) if scan_layers else one_by_one(len(blocks))
        for name, stack in result.stacks().items():
            setattr(result, name, _stack([blocks[layer] for layer in stack]))
        return result

    def __len__(self) -> int:
        return self.runs[-1].stop

    def __getitem__(self, layer: int) -> Block:
        """A copy of one layer's block. Writing to it warns."""
        return warning_when_written(self.block(layer), _ONLY_A_COPY)

    def __setitem__(self, layer: int, block: Block) -> None:
        raise TypeError("stacked blocks cannot be replaced; create or load the model with editable=True")

    def __iter__(self) -> Iterator[Block]:
        return (self[layer] for layer in range(len(self)))

    def block(self, layer: int) -> Block:
        stacked, repeat = self.locate(layer)
        return stacked if repeat is None else take_layer(stacked, repeat)

    def locate(self, layer: int) -> tuple[Block, Any]:
        """The stacked block that holds a layer, and the layer's place in it."""
        layer = range(len(self))[layer]
        run = next(run for run in self.runs if layer < run.stop)
        repeat, place = divmod(layer - run.start, run.period)
        return getattr(self, _name(run.stacks()[place])), repeat

    def mixers(self) -> list[Mixer]:
        """Each layer's mixer, still stacked with its repeats: for the methods that read no parameters."""
        stacked = {layer: getattr(self, name).mixer for name, stack in self.stacks().items() for layer in stack}
        return [stacked[layer] for layer in range(len(self))]

    def stacks(self) -> dict[str, range]:
        """The layers that each attribute holds."""
        return {_name(stack): stack for run in self.runs for stack in run.stacks()}

    @property
    def is_stacked(self) -> bool:
        return any(run.repeats > 1 for run in self.runs)

    def for_decoding(self) -> Self:
        """The same blocks for a loop of steps, which reads the matrices where they lie.

        The small parameters are copied apart once. Slicing them in the loop would cost a launch each, or make each
        layer's fusions differ by an offset, so that none is compiled only once.
        """
        copies: list[Any] = [None] * len(self)
        for name, stack in self.stacks().items():
            leaves = jax.tree.leaves(getattr(self, name))
            sizes = [a.size * a.dtype.itemsize for a in leaves]
            most = min(_SMALL_BYTES * len(stack), _SMALL_SHARE * sum(sizes)) if len(stack) > 1 else -1
            small = [a if size <= most else None for a, size in zip(leaves, sizes, strict=True)]
            for repeat, layer in enumerate(stack):
                copies[layer] = _take_jitted(small, np.int32(repeat)) if len(stack) > 1 else small
        result = detached(self)
        result.copies = nnx.data(copies)
        return result

    def unstacked(self) -> "BlockStack":
        """The same blocks with arrays of their own."""
        return BlockStack.of([self.block(layer) for layer in range(len(self))], scan_layers=False)

    def apply(
        self, step: Step, carry: Any, inputs: Sequence[Any] | None = None, *, scan: bool, inference: bool = False
    ) -> tuple[Any, list]:
        """Run `step` on each layer in order, with one of `inputs` each. Returns the carry and an output per layer.

        Scanning compiles each pattern once, but copies the inputs and outputs into and out of stacks. For `inference`,
        experts are read in their stacks. What a step updates in its block is written back to the stacks.
        """
        own = [None] * len(self) if inputs is None else inputs
        outputs: list[Any] = []

        def tracked_step(block: Block, carry: Any, item: Any) -> tuple[Any, tuple[Any, Updates]]:
            (carry, output), updates = tracked(step, block, carry, item)
            return carry, (output, updates)

        def pattern(stacks: list[Block], carry: Any, items: tuple[list[Block], list, Any]) -> tuple[Any, list]:
            results = []
            for stacked, block, item in zip(stacks, *items[:2], strict=True):
                carry, result = tracked_step(
                    _with_experts_in(stacked, items[2], block) if inference else block, carry, item
                )
                results.append(result)
            return carry, results

        for run in self.runs:
            if scan and run.repeats > 1:
                stacks = [getattr(self, _name(s)) for s in run.stacks()]
                stacked_inputs = [_stack([own[layer] for layer in s]) for s in run.stacks()]
                repeats = np.arange(run.repeats, dtype=np.int32) if inference else None
                carry, results = lax.scan(functools.partial(pattern, stacks), carry, (stacks, stacked_inputs, repeats))
                outputs += [take_layer(result, repeat) for repeat in range(run.repeats) for result in results]
            else:
                for layer in range(run.start, run.stop):
                    block = self._for_inference(carry, layer) if inference else self.block(layer)
                    carry, result = tracked_step(block, carry, own[layer])
                    outputs.append(result)
        for name, stack in self.stacks().items():
            self._write_back(getattr(self, name), _stack([outputs[layer][1] for layer in stack]))
        return carry, [output for output, _ in outputs]

    def _write_back(self, block: Block, updates: Updates) -> None:
        if self.copies is None:
            apply_updates(block, updates)
        elif lost := [path for path, node in updates.items() if not isinstance(node, nnx.Intermediate)]:
            raise ValueError(
                f"a block updates {'.'.join(map(str, lost[0]))}, which generation cannot keep: call model.eval() to "
                "turn dropout off, and keep any other state in the mixer's cache"
            )

    def _for_inference(self, carry: Any, layer: int) -> Block:
        stacked, repeat = self.locate(layer)
        if self.copies is None:
            return block_at(stacked, repeat)
        leaves, tree = jax.tree.flatten(stacked)
        place: Any = repeat
        if self.is_stacked and current_target().platform == "cpu":
            # There a slice is a copy, and XLA would make every layer's before it runs the first. JAX 0.10 ignores
            # a barrier, so the index gets a zero that is known only once the layer before has run.
            place += (0 * jax.tree.leaves(carry)[0] > 1).any().astype(jnp.int32)
        pairs = zip(leaves, self.copies[layer], strict=True)
        block = jax.tree.unflatten(tree, [take_layer(whole, place) if own is None else own for whole, own in pairs])
        return _with_experts_in(stacked, repeat, block)


def _without_blocks(cls: type[BlockStack]) -> BlockStack:
    result = cls.__new__(cls)
    vars(result).update(vars(nnx.Module()))  # Flax's own bookkeeping
    return result


def layer_keys(rngs: nnx.Rngs, count: int) -> dict[str, jax.Array]:
    """A key for each layer in each stream. The parameters come from the layers' default stream."""
    others = {name: stream for name, stream in rngs.items() if name not in ("default", "params")}
    return {name: jax.random.split(stream(), count) for name, stream in ({"default": rngs.params} | others).items()}


def create_block(config: LayerConfig, builder: Builder, keys: dict[str, jax.Array]) -> Block:
    return Block(config, dataclasses.replace(builder, rngs=nnx.Rngs(**keys)))


def block_at(stacked: Block, repeat: Any) -> Block:
    """One layer of a stacked block, for inference. `repeat` may be traced, and is None if it is not stacked."""
    return stacked if repeat is None else _with_experts_in(stacked, repeat, take_layer(stacked, repeat))


def _with_experts_in(stacked: Block, repeat: Any, block: Block) -> Block:
    if isinstance(block.mlp, MoE) and isinstance(stacked.mlp, MoE):
        block.mlp.read_from(stacked.mlp, repeat)
    return block


def _name(stack: range) -> str:
    return f"layer_{stack.start}"


def _stack(trees: list[Any]) -> Any:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


def take_layer(tree: Any, index: Any) -> Any:
    take: Any = lax.index_in_dim if isinstance(index, int) else lax.dynamic_index_in_dim
    return jax.tree.map(lambda a: take(a, index, keepdims=False), tree)


_take_jitted = jax.jit(take_layer)
