"""Where the engine's arrays lie: with the model's, on one device or on a mesh."""

from typing import Any

import jax
from jax import P
from jax.sharding import AxisType, NamedSharding, make_single_device_sharding

from lax_linear.models.decoding_loop import for_decoding
from lax_linear.models.engine.layers import is_paged
from lax_linear.models.engine.state import Memory, Networks
from lax_linear.models.parameters import parameter_name


class Placement:
    """A mesh's axes count as Auto here, whatever their type: the compiler shards the inside of each step."""

    def __init__(self, networks: Networks) -> None:
        named = [(parameter_name(path), _on_mesh(a)) for path, a in jax.tree.leaves_with_path(networks)]
        mesh = next((sharding.mesh for _, sharding in named if sharding), None)
        self.mesh = mesh and jax.sharding.Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.shape))
        self.whole: Any
        if self.mesh is None:
            self.whole = make_single_device_sharding(
                *jax.device_put(networks.model.embed.embedding.get_value()).devices()
            )
        else:
            self.whole = NamedSharding(self.mesh, P())
        self._weights = [NamedSharding(self.mesh, own.spec) if self.mesh and own else self.whole for _, own in named]
        # The mesh axis that splits heads is the one that splits the rows of a mixer's output projection.
        outputs = (own.spec[-2] for name, own in named if own and name.endswith("mixer.out_proj.kernel"))
        self._tensor = next((axis for axis in outputs if isinstance(axis, str)), None)
        self.shards = self.mesh.shape[self._tensor] if self.mesh and self._tensor else 1

    def context(self) -> Any:
        return jax.set_mesh(self.mesh)

    def free_bytes(self) -> int | None:
        stats = [device.memory_stats() or {} for device in self.whole.addressable_devices]
        if not all("bytes_limit" in own for own in stats):
            return None
        return min(own["bytes_limit"] - own["bytes_in_use"] for own in stats)

    def prepared(self, networks: Networks) -> Networks:
        """On these devices, and as `BlockStack.for_decoding` has them."""
        arrays, tree = jax.tree.flatten(networks)
        with self.context():
            networks = jax.tree.unflatten(tree, jax.device_put(arrays, self._weights))
            return for_decoding(networks)

    def of_memory(self, memory: Memory) -> Memory:
        """Pages and recurrent states are split by head, where the heads go round."""

        def by_head(a: Any, axis: int) -> Any:
            if self.mesh is None or self.shards == 1 or a.ndim != 4 or a.shape[axis] % self.shards:
                return self.whole
            return NamedSharding(self.mesh, P(*[None] * axis, self._tensor))

        def layer(own: Any) -> Any:
            return jax.tree.map(lambda a: by_head(a, 2 if is_paged(own) else 1), own)

        return Memory(self.whole, tuple(map(layer, memory.model)), tuple(map(layer, memory.proposer)))


def _on_mesh(a: Any) -> Any:
    """The array's sharding with an entry for each axis, or None."""
    if not isinstance(sharding := getattr(a, "sharding", None), NamedSharding):
        return None
    return sharding.update(spec=P(*sharding.spec, *[None] * (a.ndim - len(sharding.spec))))
