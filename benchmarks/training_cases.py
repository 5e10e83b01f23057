"""The models and training steps that `benchmarks.training` times."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array, lax

import lax_linear as ll
from lax_linear import models

LEARNING_RATE, DOCUMENT_TOKENS = 3e-4, 500
MIXERS = {"gdn": models.GatedDeltaNetConfig, "kda": models.KimiDeltaAttentionConfig}
REMAT = {
    "full": True,
    "kernels": jax.checkpoint_policies.dots_with_no_batch_dims_saveable,  # and the elementwise work
    "elementwise": "elementwise",
    "none": False,
}
CUBLAS = {"xla_gpu_enable_triton_gemm": False}  # which takes far less tuning
COMPILER_OPTIONS = CUBLAS | {
    "xla_gpu_enable_dynamic_slice_fusion": False,  # it repeats each product whose result a scan keeps
    "xla_disable_hlo_passes": "rematerialization",  # it repeats work well before memory runs out
}


class Size(NamedTuple):
    layers: int
    width: int
    heads: int
    mlp: int
    vocabulary: int
    rows: int
    length: int


FULL, TINY = Size(24, 2048, 16, 5632, 128256, 16, 4096), Size(2, 32, 2, 64, 96, 16, 16)


class Case(NamedTuple):
    op: str
    remat: str  # a key of `REMAT`, or "jla" for the peer
    micro_rows: int = FULL.rows
    layers: str = "scanned"  # or "unrolled"
    fp8: bool = False

    @classmethod
    def parse(cls, text: str) -> "Case":
        parts = (int(part) if part.isdigit() else part for part in text.removesuffix(":fp8").split(":"))
        case = cls(*parts, fp8=text.endswith(":fp8"))
        known = case.op in MIXERS and case.remat in (*REMAT, "jla") and case.layers in ("scanned", "unrolled")
        if not known or not case.micro_rows or FULL.rows % case.micro_rows:
            raise ValueError(text)
        return case

    def __str__(self) -> str:
        return ":".join(map(str, self[:2] if self.remat == "jla" else self[:4])) + ":fp8" * self.fp8


class Trainer(NamedTuple):
    start: Callable[[], Any]  # the parameters and the optimizer's state
    step: Callable[[Any, dict[str, Array]], tuple[Any, Array]]  # the next of those, and the loss
    compiler_options: dict[str, Any]


def model_config(op: str, size: Size) -> models.Config:
    return models.Config(
        vocab_size=size.vocabulary,
        hidden_size=size.width,
        num_layers=size.layers,
        mixers=MIXERS[op](num_heads=size.heads),
        mlps=models.DenseMLPConfig(intermediate_size=size.mlp),
    )


def make_batch(size: Size) -> dict[str, np.ndarray]:
    """Random tokens by Zipf's law, so that there is something to learn."""
    random = np.random.default_rng(0)
    tokens = (size.vocabulary ** random.random((size.rows, size.length + 1))).astype(np.int32)
    documents = np.cumsum(random.random((size.rows, size.length)) < 1 / DOCUMENT_TOKENS, 1, np.int32)
    return {"input_ids": tokens[:, :-1], "labels": tokens[:, 1:], "segment_ids": documents}


def flops_per_token(op: str, size: Size) -> int:
    """Six per weight of a matrix product, the head's included. The recurrence and recomputation do not count."""
    model = jax.eval_shape(lambda: models.CausalLM(model_config(op, size), rngs=nnx.Rngs(0)))
    return 6 * sum(
        layer.kernel.get_value().size for _, layer in nnx.iter_modules(model) if isinstance(layer, nnx.Linear)
    )


def trainer(case: Case, size: Size) -> Trainer:
    return _peer(case, size) if case.remat == "jla" else _ours(case, size)


def _ours(case: Case, size: Size) -> Trainer:
    adamw = optax.adamw(LEARNING_RATE, b2=0.95, weight_decay=0.1, mask=models.weight_decay_mask)
    optimizer, count = optax.chain(optax.clip_by_global_norm(1.0), adamw), size.rows // case.micro_rows

    def start() -> Any:
        options: dict[str, Any] = {"remat": REMAT[case.remat], "scan_layers": case.layers == "scanned"}
        model = models.CausalLM(
            model_config(case.op, size), dtype=jnp.bfloat16, fp8=case.fp8, **options, rngs=nnx.Rngs(0)
        )
        return model, optimizer.init(model)

    @jax.value_and_grad
    def share(model: models.CausalLM, batch: dict[str, Array]) -> Array:
        hidden, _ = model.hidden_states(batch["input_ids"], segment_ids=batch["segment_ids"])
        return ll.linear_cross_entropy(hidden, model.head_kernel, batch["labels"], reduction="mean") / count

    def step(state: Any, batch: dict[str, Array]) -> tuple[Any, Array]:
        model, moments = state

        def add(total: Any, micro_batch: dict[str, Array]) -> tuple[Any, None]:
            return jax.tree.map(jnp.add, total, share(model, micro_batch)), None

        micro_batches = jax.tree.map(lambda a: a.reshape(count, case.micro_rows, -1), batch)
        (loss, gradients), _ = lax.scan(add, jax.tree.map(jnp.zeros_like, (0.0, model)), micro_batches)
        updates, moments = optimizer.update(gradients, moments, model)
        return (optax.apply_updates(model, updates), moments), loss

    return Trainer(start, step, COMPILER_OPTIONS)


def _peer(case: Case, size: Size) -> Trainer:
    """jax-linear-attention's own model, optimizer and step, set as in the runs that it publishes."""
    from jla.models.lm import build_model
    from jla.models.presets import get_preset
    from jla.training.optimizers import create_optimizer
    from jla.training.step import LossConfig, build_train_step, lm_loss

    config = get_preset({"gdn": "gdn-hd128-1p3b", "kda": "kda-1p3b"}[case.op])
    heads = {"num_k_heads": size.heads, "num_v_heads": size.heads}
    channels = dict.fromkeys(("head_k_dim", "head_v_dim"), size.width // size.heads)
    config = dataclasses.replace(
        config,
        vocab_size=size.vocabulary,
        d_model=size.width,
        d_ff=size.mlp,
        n_layers=size.layers,
        layer_types=config.layer_types[: size.layers],
        linear_attention=dataclasses.replace(config.linear_attention, **heads, **channels),
        **({"fp8": "delayed", "fp8_fused": True} if case.fp8 else {}),
    )
    optimizer = create_optimizer(lr=LEARNING_RATE)
    # Its published KDA run leaves this loss off, though it reports it as the faster one on one GPU.
    update = build_train_step(optimizer, lm_loss(LossConfig(impl="auto", grad_in_forward=True)), donate=False)

    def start() -> Any:
        # Its FP8 states share arrays, which a step could not take over twice.
        model = jax.tree.map(jnp.copy, build_model(config, key=jax.random.key(0)))
        return model, optimizer.init(model)

    def step(state: Any, batch: dict[str, Array]) -> tuple[Any, Array]:
        *state, metrics, _ = update(*state, {name: a[None] for name, a in batch.items()}, jax.random.key(0))
        return tuple(state), metrics["loss"]

    return Trainer(start, step, CUBLAS | {"xla_gpu_enable_latency_hiding_scheduler": True})
