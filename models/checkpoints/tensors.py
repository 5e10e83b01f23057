"""A model's parameters as files hold them: by name and per layer, however the model stacks them."""

import functools
import inspect
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import AbstractMesh, NamedSharding, Sharding

from lax_linear.models.block_list import BlockList
from lax_linear.models.causal_lm import CausalLM
from lax_linear.models.config import Config
from lax_linear.models.parameters import parameter_name
from lax_linear.pallas_kernels import compat

Shape = tuple[int, ...]
Region = tuple[slice, ...]  # With a start and a stop on every axis.
# Writes a region of the named tensor into an array.
Read = Callable[[str, Region, np.ndarray], None]

LONGEST_AXIS = 2**24


class _Leaf(NamedTuple):
    path: str
    names: list[str]  # one per layer if `stacked`, else one
    stacked: bool
    array: Any  # For random keys, their bits.


def _is_key(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def _leaves(model: CausalLM) -> list[_Leaf]:
    stacks, stacked, leaves = model.blocks.stacks(), not isinstance(model.blocks, BlockList), []
    for path, array in jax.tree.leaves_with_path(model):
        name = parameter_name(path)
        if _is_key(array):
            abstract = isinstance(array, jax.ShapeDtypeStruct)
            array = jax.eval_shape(jax.random.key_data, array) if abstract else jax.random.key_data(array)
        if name.startswith("blocks."):
            _, stack, rest = name.split(".", 2)
            leaves.append(_Leaf(name, [f"layers.{layer}.{rest}" for layer in stacks[stack]], stacked, array))
        else:
            leaves.append(_Leaf(name, [name], False, array))
    return leaves


def abstract_model(config: Config, **options: Any) -> CausalLM:
    try:
        model = jax.eval_shape(lambda: CausalLM(config, rngs=nnx.Rngs(0), **options))
    except OverflowError as error:
        raise ValueError(f"the config's sizes are too large: {error}") from error
    for leaf in _leaves(model):
        if max(shape := leaf.array.shape[leaf.stacked :], default=0) > LONGEST_AXIS:
            raise ValueError(f"the config gives {leaf.names[0]} the shape {list(shape)}, but the limit is 2²⁴ an axis")
    return model


class Tensor(NamedTuple):
    """One layer of a parameter, wherever it lies."""

    array: Any
    layer: int | None

    @property
    def shape(self) -> Shape:
        return self.array.shape[self.layer is not None :]

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.array.dtype)

    @property
    def spans_hosts(self) -> bool:
        """Whether every process must take part in `on_host`."""
        array = self.array
        return isinstance(array, jax.Array) and not (array.is_fully_addressable or array.is_fully_replicated)

    def on_host(self) -> np.ndarray:
        array = self.array
        if isinstance(array, jax.Array) and array.is_fully_replicated:
            array = array.addressable_data(0)
        if not isinstance(array, jax.Array) or [device.platform for device in array.devices()] == ["cpu"]:
            return np.asarray(array)[... if self.layer is None else (self.layer, ...)]
        # Even a whole array is copied, as one that has been on the host keeps its copy there.
        whole = NamedSharding(array.sharding.mesh, jax.P()) if self.spans_hosts else None  # type: ignore[attr-defined]
        with jax.set_mesh(None), compat.without_call_stacks():  # type: ignore[arg-type]
            return np.asarray(jax.jit(_layer, out_shardings=whole)(array, self.layer))


def _layer(array: jax.Array, layer: jax.Array | None) -> jax.Array:
    return jnp.copy(array) if layer is None else array[layer]


def model_tensors(model: CausalLM) -> dict[str, Tensor]:
    """Such as `embed.embedding` and `layers.3.mixer.in_proj.kernel`."""
    return {
        name: Tensor(leaf.array, layer if leaf.stacked else None)
        for leaf in _leaves(model)
        for layer, name in enumerate(leaf.names)
    }


def named_tensors(model: CausalLM) -> dict[str, np.ndarray]:
    return {name: tensor.on_host() for name, tensor in model_tensors(model).items()}


def tensor_shapes(model: CausalLM) -> dict[str, Shape]:
    return {name: tensor.shape for name, tensor in model_tensors(model).items()}


def check_depth(config: Config, found: Collection[str], source: object) -> None:
    """A check that is quick even where building the model is not."""
    if config.num_layers > len(found):
        raise ValueError(
            f"{source} lacks tensors that its config needs: it has {len(found)} for {config.num_layers} layers"
        )


def check_names(needed: Collection[str], found: Collection[str], source: object) -> None:
    if missing := set(needed) - set(found):
        raise ValueError(f"{source} lacks tensors that its config needs: {_some(missing)}")
    if unexpected := set(found) - set(needed):
        raise ValueError(f"{source} holds tensors that its config has no place for: {_some(unexpected)}")


def check_shapes(needed: Mapping[str, Shape], found: Mapping[str, Shape], source: object) -> None:
    """Libraries disagree about axes of size 1, which do not move any value."""
    for name, shape in needed.items():
        if [n for n in found[name] if n != 1] != [n for n in shape if n != 1]:
            raise ValueError(f"{name} in {source} has shape {list(found[name])}, but its config needs {list(shape)}")


def with_float32(model: CausalLM, names: Collection[str]) -> CausalLM:
    """An abstract `model` with these tensors, and those in a stack with them, in float32."""
    arrays = [
        array.update(dtype=jnp.float32) if any(name in names for name in leaf.names) else array
        for leaf, array in zip(_leaves(model), jax.tree.leaves(model), strict=True)
    ]
    return jax.tree.unflatten(jax.tree.structure(model), arrays)


def filled(model: CausalLM, read: Read, sharding: Any = None) -> CausalLM:
    """`model`, which may be abstract, with every tensor read anew.

    The host holds one piece of one parameter at a time, and reads only the pieces of its own devices.
    """
    leaves = _leaves(model)
    targets = dict(zip((leaf.path for leaf in leaves), _shardings(model, sharding), strict=True))
    # The largest go first, so that their temporary copies come while most of the model is still on disk.
    ordered = sorted(leaves, key=lambda leaf: -leaf.array.size)
    arrays = {leaf.path: _loaded(leaf, read, targets[leaf.path]) for leaf in ordered}
    loaded = jax.tree.unflatten(jax.tree.structure(model), [arrays[leaf.path] for leaf in leaves])
    return jax.tree.map(lambda a, like: jax.random.wrap_key_data(a) if _is_key(like) else a, loaded, model)


def _loaded(leaf: _Leaf, read: Read, sharding: Sharding | None) -> jax.Array:
    shape = leaf.array.shape

    def piece(region: Region) -> np.ndarray:
        values = _aligned_empty(tuple(axis.stop - axis.start for axis in region), leaf.array.dtype)
        for layer, name in enumerate(leaf.names[region[0]] if leaf.stacked else leaf.names):
            read(name, region[leaf.stacked :], values[layer, ...] if leaf.stacked else values)
        return values

    if sharding is None:
        return jax.device_put(piece(tuple(slice(0, n) for n in shape)), may_alias=True).block_until_ready()
    holders: dict[tuple, list[Any]] = {}
    try:
        sharding.shard_shape(shape)
        for device, index in sharding.addressable_devices_indices_map(shape).items():
            bounds = tuple(axis.indices(n)[:2] for axis, n in zip(index or (), shape, strict=True))
            holders.setdefault(bounds, []).append(device)
    except (IndexError, ValueError) as error:
        raise ValueError(f"{leaf.path} of shape {list(shape)} cannot take its sharding: {error}") from error
    shards = []
    for bounds, devices in holders.items():
        values = piece(tuple(slice(*axis) for axis in bounds))
        places = [
            jax.sharding.make_single_device_sharding(device, memory_kind=sharding.memory_kind) for device in devices
        ]
        # Devices that shared one buffer would overwrite each other's once it is donated.
        own = [values if place is places[0] or devices[0].platform != "cpu" else values.copy() for place in places]
        shards += jax.block_until_ready(jax.device_put(own, places, may_alias=True))
    return jax.make_array_from_single_device_arrays(shape, sharding, shards, dtype=leaf.array.dtype)


def _shardings(model: CausalLM, sharding: Any) -> list[Any]:
    """One for each leaf."""
    count = len(jax.tree.leaves(model))
    if sharding is None or isinstance(sharding, Sharding):
        given = [sharding] * count
    else:
        # A tree of shardings that is shaped like a model is callable too.
        is_function = inspect.isroutine(sharding) or isinstance(sharding, functools.partial)
        given = jax.tree.leaves(sharding(model) if is_function else sharding)
        if len(given) != count or not all(isinstance(one, Sharding) for one in given):
            expected = f"a jax.sharding.Sharding, a tree of one for each of {count} parameters, or a function giving it"
            raise TypeError(f"sharding must be {expected}; got {type(sharding).__name__}")

    def on_devices(one: Any) -> Any:
        if not (isinstance(one, NamedSharding) and isinstance(one.mesh, AbstractMesh)):
            return one
        if jax.sharding.get_mesh().empty:
            raise ValueError("a sharding on an abstract mesh needs devices: load under jax.set_mesh")
        return NamedSharding(jax.sharding.get_mesh(), one.spec)

    return list(map(on_devices, given))


def _aligned_empty(shape: Shape, dtype: Any) -> np.ndarray:
    """The CPU backend takes over a buffer that is aligned like this without copying it."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.empty(size + 64, np.uint8)
    start = -buffer.ctypes.data % 64
    return buffer[start : start + size].view(dtype).reshape(shape)


def _some(names: set[str]) -> str:
    shown = (repr(name[:200])[1:-1] for name in sorted(names)[:5])  # A name from a file may hold anything.
    return ", ".join(shown) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
