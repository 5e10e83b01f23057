"""Train one model on real text in bfloat16 and in FP8, and compare the held-out losses.

usage: python -m benchmarks.fp8_loss --out FILE.json

The text is the Python sources of this interpreter's library and of JAX, as bytes. The loop is that of
`lax-linear train`, and `benchmarks.charts` draws the recorded curves.
"""

import argparse
import json
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from benchmarks.timing import report
from benchmarks.training_cases import Size, model_config
from lax_linear import models
from lax_linear.cli.data import Data, text_data
from lax_linear.cli.metrics import Metrics
from lax_linear.cli.recipe import Recipe
from lax_linear.cli.training import train

FULL, TINY = Size(8, 1024, 8, 2816, 256, 16, 1024), Size(1, 32, 2, 64, 256, 16, 64)
VALIDATIONS = 20


def python_sources(recipe: Recipe, tiny: bool) -> Data:
    library = Path(sysconfig.get_path("stdlib"))
    files = [library / "this.py"] if tiny else [*library.glob("*.py"), *Path(jax.__file__).parent.rglob("*.py")]
    with tempfile.NamedTemporaryFile() as joined:
        joined.write(b"\n\n".join(path.read_bytes() for path in sorted(files)))
        joined.flush()
        return text_data(Path(joined.name), recipe, seed=0)


def run(size: Size, recipe: Recipe, data: Data, fp8: bool) -> dict[str, Any]:
    """Both precisions start from the same weights and see the same batches."""
    options: dict[str, Any] = {"dtype": jnp.bfloat16, "remat": True, "fp8": fp8}
    model = jax.jit(lambda: models.CausalLM(model_config("gdn", size), **options, rngs=nnx.Rngs(0)))()
    with tempfile.TemporaryDirectory() as folder:
        every = max(recipe.steps // VALIDATIONS, 1)
        train(model, data, recipe, validate_every=every, metrics=Metrics(Path(folder), tensorboard=False))
        steps = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    curve = {step["step"]: round(step["validation_loss"], 4) for step in steps if "validation_loss" in step}
    return {
        "precision": "FP8" if fp8 else "bfloat16",
        "parameters": sum(a.size for a in jax.tree.leaves(model)),
        "text_bytes": data.corpus and len(data.corpus.training),
        "bits_per_byte": curve[recipe.steps],
        "curve": curve,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", required=True, metavar="FILE.json")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--tiny", action="store_true", help="a model small enough to try the script on a CPU")
    arguments = parser.parse_args()
    size = TINY if arguments.tiny else FULL
    recipe = Recipe(steps=arguments.steps, rows=size.rows, length=size.length, learning_rate=6e-4)
    data = python_sources(recipe, arguments.tiny)
    report((run(size, recipe, data, fp8) for fp8 in (False, True)), arguments.out)


if __name__ == "__main__":
    main()
