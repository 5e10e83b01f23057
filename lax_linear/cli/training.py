"""The training loop, on packed documents."""

import functools
import math
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array, P
from tqdm import tqdm

import lax_linear as ll
from lax_linear import models
from lax_linear._ops.backends import PLAIN
from lax_linear.cli.corpus import Batch
from lax_linear.cli.data import Data
from lax_linear.cli.mesh import shardings
from lax_linear.cli.metrics import Metrics
from lax_linear.cli.recipe import Recipe
from lax_linear.cli.snapshots import Progress, Snapshots


def _own_losses(model: models.CausalLM, batch: Batch, in_bits: bool, axis: str | None = None) -> tuple[Array, Array]:
    hidden, aux = model.hidden_states(batch.inputs, mask=batch.valid, segment_ids=batch.segment_ids, sequence_axis=axis)
    balance = aux["balance_loss"].mean() if "balance_loss" in aux else jnp.float32(0)
    if in_bits:  # The logits of 256 bytes are few enough to hold.
        bits = optax.softmax_cross_entropy_with_integer_labels(model.logits(hidden), batch.targets) / math.log(2)
        return jnp.where(batch.counted, bits, 0).sum(), balance
    options: dict[str, Any] = {"mask": batch.counted, "softcap": model.config.logit_softcap, "reduction": "sum"}
    options["implementation"] = model.implementation if model.implementation in PLAIN else None
    return ll.linear_cross_entropy(hidden, model.head_kernel, batch.targets, **options), balance


def losses(model: models.CausalLM, batch: Batch, in_bits: bool) -> tuple[Array, Array]:
    """The summed loss of the counted tokens, and the balance loss of any experts.

    Under a mesh, rows are split over its axis "data" and each row over "sequence".
    """
    mesh, tokens = jax.sharding.get_abstract_mesh(), P("data", "sequence")
    if not mesh.empty:
        batch = jax.lax.with_sharding_constraint(batch, tokens)
    if mesh.empty or mesh.shape["sequence"] == 1:
        return _own_losses(model, batch, in_bits)

    @jax.shard_map(in_specs=(P(), tokens), out_specs=tokens)
    def in_pieces(model: models.CausalLM, batch: Batch) -> tuple[Array, ...]:
        return tuple(loss.reshape(1, 1) for loss in _own_losses(model, batch, in_bits, "sequence"))

    total, balance = in_pieces(model, batch)
    return total.sum(), balance.mean()


def validation_loss(model: models.CausalLM, data: Data) -> float:
    totals = [jax.jit(losses, static_argnums=2)(model, batch, data.in_bits)[0] for batch in data.validation]
    return sum(map(float, totals)) / sum(int(batch.counted.sum()) for batch in data.validation)


def gradients(graph: Any, params: Any, frozen: Any, batch: Batch, recipe: Recipe, in_bits: bool) -> tuple[Any, Array]:
    """Those of the mean loss of a step's counted tokens, however they fall into micro-batches, and that loss."""
    count, parts = batch.counted.sum(), recipe.micro_batches

    @functools.partial(jax.grad, has_aux=True)
    def share(params: Any, part: Batch) -> tuple[Array, Array]:
        total, balance = losses(nnx.merge(graph, params, frozen), part, in_bits)
        return total / count + recipe.balance_weight * balance / parts, total / count

    def add(total: Any, part: Batch) -> tuple[Any, None]:
        return jax.tree.map(jnp.add, total, share(params, part)), None

    if parts == 1:
        return share(params, batch)
    split = jax.tree.map(lambda a: a.reshape(parts, -1, recipe.length), batch)
    return jax.lax.scan(add, jax.tree.map(jnp.zeros_like, (params, jnp.float32(0))), split)[0]


def train(
    model: models.CausalLM,
    data: Data,
    recipe: Recipe,
    *,
    validate_every: int = 100,
    snapshots: Snapshots | None = None,
    metrics: Metrics | None = None,
) -> list[float]:
    """Train `model` in place, or only its adapters, from the latest of `snapshots` if any. Returns each step's loss."""
    optimizer, rates = recipe.transformation(), recipe.learning_rates()
    trained = nnx.LoRAParam if nnx.state(model, nnx.LoRAParam) else nnx.Param
    graph, params, frozen = nnx.split(model, trained, ...)  # type: ignore[misc]
    shapes = jax.eval_shape(lambda params: (params, optimizer.init(params)), params)
    places = shardings(shapes)

    @functools.partial(jax.jit, donate_argnums=(0, 1), out_shardings=(*places, None))
    def update(params: Any, state: Any, frozen: Any, batch: Batch, step: int) -> tuple[Any, Any, dict[str, Array]]:
        slopes, loss = gradients(graph, params, frozen, batch, recipe, data.in_bits)
        updates, state = optimizer.update(slopes, state, params)
        report = {"loss": loss, "gradient_norm": optax.tree.norm(slopes), "learning_rate": rates(step - 1)}
        return optax.apply_updates(params, updates), state, report

    like = jax.tree.map(lambda a, place: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=place), shapes, places)
    if snapshots is not None and (saved := snapshots.latest(Progress(like[0], like[1], []))):
        params, state, history, position = saved
        print(f"resuming after step {len(history)}", flush=True)
    else:
        params, history, position = jax.device_put(params, places[0]), [], None
        state = jax.jit(optimizer.init, out_shardings=places[1])(params)
    nnx.update(model, params)
    done, unit = len(history), "bits/byte" if data.in_bits else "nats/token"
    batches = data.batches(done, position)
    upcoming = next(batches)
    if metrics is not None:
        metrics.start_after(done)

    steps, quiet = range(done + 1, recipe.steps + 1), jax.process_index() > 0
    with tqdm(steps, "training", recipe.steps, initial=done, unit="step", mininterval=1, disable=quiet) as bar:
        for step in bar:
            started, (batch, position) = time.perf_counter(), upcoming
            params, state, report = update(params, state, frozen, batch, step)
            if step < recipe.steps:
                upcoming = next(batches)  # while the devices work
            values = {name: float(value) for name, value in report.items()}
            for name in ("loss", "gradient_norm"):
                if not math.isfinite(values[name]):
                    raise FloatingPointError(f"the {name.replace('_', ' ')} is {values[name]} at step {step}")
            history.append(values["loss"])
            values["tokens"] = int(batch.counted.sum())
            values["tokens_per_second"] = batch.inputs.size / (time.perf_counter() - started)
            values |= {"epoch": position.epoch} if position else {}
            if data.validation and (step % validate_every == 0 or step == recipe.steps):
                values["validation_loss"] = validation_loss(nnx.merge(graph, params, frozen), data)
            bar.set_postfix_str(f"{np.mean(history[-20:]):.3f} {unit}", refresh=False)
            if metrics is not None:
                metrics.write(step, values)
            if snapshots is not None:
                snapshots.save_if_due(Progress(params, state, history, position))
    nnx.update(model, params)
    return history
