"""The public names are fixed. `python -m tests.test_public_names` rewrites their listing after an addition."""

import difflib
import inspect
import typing
from pathlib import Path

import jax
import pytest
from flax import nnx

from docs import public_api as api
from lax_linear import cli, models
from lax_linear.models.checkpoints.tensors import tensor_shapes

LISTING = Path(__file__).with_name("public_names.txt")
ADVICE = """The public interface differs from tests/public_names.txt.
Removing or renaming anything, moving a positional argument or changing a default breaks users and is not allowed.
For an addition, such as a keyword argument, update the listing: python -m tests.test_public_names
"""

# Each with the options that add parameters.
MIXERS = [
    models.GatedLinearAttentionConfig(conv_size=4, conv_bias=True),
    models.GatedDeltaNetConfig(conv_bias=True),
    models.KimiDeltaAttentionConfig(conv_bias=True),
    models.CombaConfig(conv_bias=True),
    models.GatedDeltaNet2Config(conv_bias=True),
    models.MambaConfig(bias=True),
    models.Mamba2Config(bias=True, head_dim=16),
    models.Mamba3Config(bias=True, head_dim=16, mimo_rank=2, output_norm=True),
    models.LinearStateSpaceConfig(bias=True),
    models.ChannelAttentionConfig(bias=True),
    models.AttentionConfig(qk_norm=models.RMSNormConfig(), output_gate=True, qkv_bias=True, out_bias=True),
    models.LatentAttentionConfig(query_rank=8, latent_bias=True, out_bias=True),
    models.MixtureOfRecursionsConfig(),
]
MODEL = {
    "vocab_size": 100,
    "hidden_size": 32,
    "num_layers": 2,
    "mixers": models.ChannelAttentionConfig(),
    "mlps": [
        models.DenseMLPConfig(bias=True),
        models.MoEConfig(num_experts=3, intermediate_size=8, router="sigmoid", shared_size=4, shared_gate=True),
    ],
    "norm_placement": ["both", "pre"],
    "depth_attention": True,
    "num_state_tokens": 2,
    "learned_positions": 10,
}


def names():
    for alias, module in api.MODULES.items():
        for name, value in api.exported(module).items():
            if inspect.isclass(value):
                yield from class_lines(f"{alias}.{name}", value)
            else:
                yield f"{alias}.{name}{api.signature(value)}"


def class_lines(name, cls):
    base, constructor = api.public_base(cls), api.constructor(cls)
    yield f"class {name}" + (f", a {base.__name__}" if base else "")
    if constructor is not None:
        yield f"{name}{api.signature(constructor)}"
    if hasattr(cls, "kind"):
        yield f"{name}.kind = {api.literal(cls.kind)}"
    for field in api.fields(cls).values() if api.is_config(cls) else ():
        default = "" if field.default is field.empty else f" = {api.literal(field.default)}"
        choices = api.choices(typing.get_type_hints(cls)[field.name])
        yield f"{name}.{field.name}{default}" + (f"  # {', '.join(choices)}" if choices else "")
    inherited = {method + api.signature(member) for method, member in api.members(base).items()} if base else set()
    methods = {method + api.signature(member) for method, member in api.members(cls).items()}
    yield from (f"{name}.{method}" for method in sorted(methods - inherited))


def flags():
    *own, subcommands = cli.make_parser()._actions
    yield from (f"lax-linear {', '.join(action.option_strings)}" for action in own)
    for command, parser in subcommands.choices.items():
        for action in parser._actions[1:]:  # after --help
            choices = f"  # {', '.join(action.choices)}" if action.choices else ""
            flag = f"{action.option_strings[0]} = {api.literal(action.default)}" if action.option_strings else None
            yield f"lax-linear {command} {flag or action.metavar}{choices}"


def parameter_lines(name, module):
    for path, parameter in nnx.to_flat_state(nnx.state(module)):
        yield f"{name}: {'.'.join(path)} {list(parameter.shape)}"
    for path, part in nnx.iter_graph(module):
        if isinstance(part, nnx.Linear) and hasattr(part, "parts"):
            yield f"{name}: columns of {'.'.join(path)} {', '.join(f'{n} {width}' for n, width in part.parts)}"


def parameters():
    for config in MIXERS:
        cls = getattr(models, type(config).__name__.removesuffix("Config"))
        yield from parameter_lines(cls.__name__, jax.eval_shape(lambda c=cls, o=config: c(32, o, rngs=nnx.Rngs(0))))
    yield from parameter_lines("CausalLM", abstract_model(**MODEL))
    stacked = abstract_model(**MODEL | {"mlps": None, "norm_placement": "pre", "norm": models.LayerNormConfig()})
    yield from parameter_lines("CausalLM, stacked", stacked)
    yield from (f"CausalLM, saved: {name} {list(shape)}" for name, shape in sorted(tensor_shapes(stacked).items()))


def abstract_model(**fields):
    return jax.eval_shape(lambda: models.CausalLM(models.Config(**fields), rngs=nnx.Rngs(0)))


def listing():
    sections = {"Names": names(), "The command line": flags(), "Parameters, at a hidden size of 32": parameters()}
    return "\n".join("\n".join([f"# {title}", *lines, ""]) for title, lines in sections.items())


@pytest.mark.quick
def test_the_public_interface_is_the_pinned_one():
    pinned, current = LISTING.read_text("utf-8").splitlines(), listing().splitlines()
    if changes := list(difflib.unified_diff(pinned, current, "pinned", "current", n=0, lineterm="")):
        pytest.fail("\n".join([ADVICE, *changes]), pytrace=False)


def test_every_mixer_has_its_parameters_pinned():
    exported = api.exported(models).values()
    mixers = {cls.config_type for cls in exported if inspect.isclass(cls) and models.Mixer in cls.__mro__[1:]}
    assert mixers == set(map(type, MIXERS))


if __name__ == "__main__":
    LISTING.write_text(listing(), encoding="utf-8")
