"""`add_lora` and `merge_lora`: which projections get adapters, under the names that PEFT knows them by."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from lax_linear._ops.checks import accumulator_dtype, positive_number, python_int
from lax_linear.models.adapters import AdaptedLinear, Adapter, merged, with_adapters
from lax_linear.models.causal_lm import CausalLM
from lax_linear.models.checkpoints.layouts import Layout, translate
from lax_linear.models.mixers.linear_base import RecurrentMixer
from lax_linear.models.mixers.mamba import Mamba, Mamba2
from lax_linear.models.mixers.mamba3 import Mamba3
from lax_linear.models.mixers.softmax import SoftmaxMixer
from lax_linear.models.mlp import DenseMLP
from lax_linear.models.parameters import Linear, MergedLinear
from lax_linear.models.updates import detached

HEAD = "lm_head"
# PEFT goes by the names of modules, which in these architectures differ from those in transformers' files.
_FORGET_GATE = r"\.(f(_[ab])?_proj)$", r".forget_gate.\1"
_MODULE_NAMES = {
    "kimi_linear": [(r"\.block_sparse_moe\.", ".mlp."), _FORGET_GATE],
    "bailing_hybrid": [(r"\.attention\.", ".self_attn."), (r"\.dense$", ".o_proj"), _FORGET_GATE],
    "nemotron_h": [(r"^backbone\.", "model.")],
}


class Target(NamedTuple):
    """A projection as PEFT sees it: some columns of one of ours."""

    name: str  # such as "model.layers.3.self_attn.q_proj"
    layer: int | None  # None for the head
    path: tuple[Any, ...]  # of our projection, within the layer's block or the model
    columns: np.ndarray

    @property
    def last_name(self) -> str:
        """Such as "q_proj", or "f_proj.0" for a part of a `Sequential`."""
        *_, before, last = f".{self.name}".split(".")
        return f"{before}.{last}" if last.isdigit() else last

    @property
    def key(self) -> str:
        """Among its projection's adapters."""
        return self.last_name.replace(".", "_")

    def owner(self, model: CausalLM) -> tuple[Any, int | None]:
        """The module that holds the projection, and the layer's place in its stack if it is stacked."""
        module: Any
        module, repeat = (model, None) if self.layer is None else model.blocks.locate(self.layer)
        for step in self.path[:-1]:
            module = getattr(module, step) if isinstance(step, str) else module[step]
        return module, repeat

    def projection(self, model: CausalLM) -> Any:
        return getattr(self.owner(model)[0], self.path[-1])


def add_lora(
    model: CausalLM, rank: int = 8, alpha: float = 16, targets: str | Sequence[str] | None = None, *, rngs: nnx.Rngs
) -> CausalLM:
    """A new model with LoRA adapters, which shares `model`'s arrays and at first computes the same.

    The adapters are float32 `nnx.LoRAParam`s, one for each of the published model's projections even where ours are
    merged. Train those alone, as with `nnx.split(tuned, nnx.LoRAParam, ...)`.

    Args:
        rank, alpha: a projection's output gains `alpha / rank · x A B`.
        targets: as PEFT's `target_modules`: endings of names, such as "q_proj", or a regular expression for whole
            names. By default every projection but the routed experts and the head, which is "lm_head".

    Example:
        >>> config = models.Config(vocab_size=64, hidden_size=32, num_layers=2, mixers=models.GatedDeltaNetConfig())
        >>> tuned = add_lora(models.CausalLM(config, rngs=nnx.Rngs(0)), 4, targets=["q_proj"], rngs=nnx.Rngs(1))
        >>> tuned.blocks[0].mixer.in_proj.adapters["q_proj"].lora_a.shape
        (32, 4)
    """
    rank, alpha = python_int("rank", rank, 1), positive_number("alpha", alpha)
    check_unadapted(model)
    if not isinstance(rngs, nnx.Rngs):
        raise TypeError(f"rngs must be an nnx.Rngs, such as nnx.Rngs(0), got {type(rngs).__name__}")
    every, key = all_targets(model), rngs.params()
    numbers = {target.name: n for n, target in enumerate(every)}

    def initial(target: Target) -> tuple[Any, Any]:
        projection = target.projection(model)
        size, dtype = projection.in_features, accumulator_dtype(projection.kernel)
        own = jax.random.fold_in(key, numbers[target.name])
        a = jax.random.uniform(own, (size, rank), dtype, -(size**-0.5), size**-0.5)
        return a, np.zeros((rank, len(target.columns)), dtype)

    return adapted(model, [(target, rank, alpha / rank) for target in _chosen(every, targets)], initial)


def merge_lora(model: CausalLM) -> CausalLM:
    """A plain model with the adapters, and any `nnx.LoRA` around a projection, added into its kernels."""
    _check_type(model)
    result, count = detached(model), 0
    for _, module in list(nnx.iter_modules(result)):  # Children come first.
        for name, child in list(vars(module).items()):
            wraps = isinstance(child, nnx.LoRA) and isinstance(child.base_module, nnx.Linear)
            if wraps or isinstance(child, AdaptedLinear):
                setattr(module, name, merged(child))
                count += 1
    if not count:
        raise ValueError("the model has no adapters to merge; they come from add_lora or load_adapter")
    return result


def check_unadapted(model: CausalLM) -> None:
    _check_type(model)
    if any(isinstance(module, AdaptedLinear) for _, module in nnx.iter_modules(model)):
        raise ValueError("the model already has adapters; start from the one without, or from merge_lora(model)")


def _check_type(model: CausalLM) -> None:
    if not isinstance(model, CausalLM):
        raise TypeError(f"model must be a CausalLM, got {type(model).__name__}")


def adapted(
    model: CausalLM, settings: Sequence[tuple[Target, int, float]], factors: Callable[[Target], tuple[Any, Any]]
) -> CausalLM:
    """`model` with an adapter of each rank and scale."""
    wanted: dict[int | None, dict[Any, Any]] = {}
    for target, *sizes in settings:
        wanted.setdefault(target.layer, {})[target.path, target.key] = sizes
    if any(wanted.get(layer) != wanted.get(stack[0]) for stack in model.blocks.stacks().values() for layer in stack):
        model = model.unstacked()  # The layers of a stack must be alike.
    model = detached(model)
    projections: dict[tuple[int, Any], dict[str, list[tuple[Target, float]]]] = {}
    for target, _, scale in sorted(settings, key=lambda setting: setting[0].layer or 0):
        place = id(target.owner(model)[0]), target.path[-1]
        projections.setdefault(place, {}).setdefault(target.key, []).append((target, scale))
    for named in projections.values():
        adapters = {}
        for name, layers in named.items():
            first, scale = layers[0]
            owner, repeat = first.owner(model)
            a, b = zip(*(factors(target) for target, _ in layers), strict=True)
            pair = (jnp.asarray(own[0]) if repeat is None else jnp.stack(own) for own in (a, b))
            adapters[name] = Adapter(*pair, scale, first.columns)  # type: ignore[call-arg,arg-type]
        setattr(owner, first.path[-1], with_adapters(first.projection(model), adapters))
    return model


def _chosen(every: list[Target], targets: str | Sequence[str] | None) -> list[Target]:
    if targets is None or targets == "all-linear":
        return [target for target in every if target.layer is not None]
    patterns = [targets] if isinstance(targets, str) else list(targets)

    def matches(target: Target, pattern: str) -> bool:
        whole = isinstance(targets, str) and re.fullmatch(pattern, target.name)
        return bool(whole) or f".{target.name}".endswith(f".{pattern}")

    if unknown := [p for p in patterns or [""] if not any(matches(target, p) for target in every)]:
        known = ", ".join(sorted({target.last_name for target in every}))
        raise ValueError(f"targets names no projection that can take an adapter with {unknown[0]!r}; there are {known}")
    return [target for target in every if any(matches(target, pattern) for pattern in patterns)]


def upstream_layout(model: CausalLM) -> Layout | None:
    """That of the checkpoint which the model came from, while its layers are still those."""
    if model.config.origin is None:
        return None
    layout = Layout(model.config)
    original = translate(layout.values)
    return layout if (original.mixers, original.mlps) == (model.config.mixers, model.config.mlps) else None


def all_targets(model: CausalLM) -> list[Target]:
    """Under their upstream names, or without a layout under names like Llama's and flash-linear-attention's."""
    found = [
        (f"layers.{layer}.{'.'.join(map(str, path))}", layer, path, owner)
        for layer in range(len(model.blocks))
        for path, owner in _projections(model.blocks.locate(layer)[0])
    ]
    shapes = {f"{ours}.kernel": getattr(owner, path[-1]).kernel.shape[-2:] for ours, _, path, owner in found}
    layout, targets = upstream_layout(model), []
    try:
        links = {} if layout is None else layout.links(shapes, {})
    except KeyError as error:
        raise ValueError(f"{error.args[0]} was wrapped or added, so it has no upstream name; adapt first") from None
    for ours, layer, path, owner in found:
        if layout is not None and (link := links.get(f"{ours}.kernel")):
            widths = {_module_name(name, layout): rows for name, rows in link.source_rows().items()}
            order = link.row_numbers().argsort()
        else:
            widths = {f"{ours.rpartition('.')[0]}.{name}": n for name, n in _own_names(owner, path[-1]).items()}
            order = np.arange(sum(widths.values()))
        columns = np.split(order, np.cumsum(list(widths.values()))[:-1])
        targets += [Target(name, layer, path, own) for name, own in zip(widths, columns, strict=True)]
    if isinstance(model.head, Linear):
        targets.append(Target(HEAD, None, ("head",), np.arange(model.head.out_features)))
    return targets


def _module_name(weight: str, layout: Layout) -> str:
    name = weight.removesuffix(".weight")
    for pattern, replacement in _MODULE_NAMES.get(layout.values["model_type"], ()):
        name = re.sub(pattern, replacement, name)
    return name


def _projections(block: Any) -> Iterator[tuple[tuple[Any, ...], Any]]:
    for path, module in nnx.iter_modules(block):
        for name, child in sorted(vars(module).items()):
            if isinstance(child, Linear) or type(child) is nnx.Linear:
                yield (*path, name), module


def _own_names(owner: Any, attribute: str) -> dict[str, int]:
    projection, is_mlp = getattr(owner, attribute), isinstance(owner, DenseMLP)
    if not isinstance(projection, MergedLinear) or isinstance(owner, Mamba | Mamba2 | Mamba3):
        output = "down_proj" if is_mlp else "o_proj" if isinstance(owner, RecurrentMixer | SoftmaxMixer) else attribute
        return {output if attribute == "out_proj" else attribute: projection.out_features}
    widths = dict(projection.parts)
    if isinstance(owner, RecurrentMixer):
        del widths["qkv"]
        widths = {name: heads * size for name, (heads, size) in zip("qkv", owner._qkv_heads(), strict=True)} | widths
    short = {"gate": "gate" if is_mlp else "g", "decay": "a", "beta": "b", "write": "w", "query": "q_a"}
    return {f"{short.get(name, name)}_proj": width for name, width in widths.items()}
