import dataclasses
import itertools
import json

import pytest

from lax_linear import models
from lax_linear.models.runs import Run, find_runs
from tests.models.support import GDN, GLA, KDA, RETNET, small_config


@pytest.mark.quick
def test_a_config_survives_json_with_its_hash():
    config = small_config([GDN, KDA, GLA, RETNET], 8, mlps=[None, models.DenseMLPConfig()], tie_embeddings=True)
    loaded = models.Config.from_dict(json.loads(json.dumps(config.to_dict())))
    assert loaded == config and hash(loaded) == hash(config)


def test_a_pattern_repeats_to_any_depth_that_it_divides():
    config = small_config([GDN, GLA], 6)
    assert config.mixers == (GDN, GLA) * 3
    assert dataclasses.replace(config, num_layers=4).mixers == (GDN, GLA) * 2


@pytest.mark.parametrize(
    ("layers", "runs"),
    [
        ("a", [(0, 1, 1)]),
        ("aaaa", [(0, 1, 4)]),
        ("aaab" * 12, [(0, 4, 12)]),
        ("p" + "ab" * 5 + "t", [(0, 1, 1), (1, 2, 5), (11, 1, 1)]),
        ("aaab", [(0, 1, 3), (3, 1, 1)]),
    ],
)
def test_repeating_layers_form_runs(layers, runs):
    assert find_runs(layers) == tuple(Run(*run) for run in runs)


def runs_by_trial(layers, start=0):
    """The layout that saved parameter paths follow: the fewest blocks, then the most repeats, then the least period."""
    rest = layers[start:]
    pairs = itertools.product(range(1, len(rest)), range(2, len(rest) + 1))
    runs = [Run(start), *(Run(start, *pair) for pair in pairs if rest.startswith(rest[: pair[0]] * pair[1]))]
    covers = [(run, *runs_by_trial(layers, run.stop)) for run in runs] if rest else [()]
    return min(covers, key=lambda cover: (sum(run.period for run in cover), cover and -cover[0].repeats))


def test_every_short_pattern_gets_the_runs_that_trying_all_gives():
    for layers in map("".join, itertools.product("ab", repeat=9)):
        assert find_runs(layers) == runs_by_trial(layers), layers


def test_a_deep_model_compares_each_layer_a_few_times():
    compared = []

    class Layer(str):
        def __eq__(self, other):
            compared.append(other)
            return str(self) == str(other)

    assert find_runs([Layer(kind) for kind in "aaab" * 500]) == (Run(0, 4, 500),)
    assert len(compared) < 10_000


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda: small_config([GDN, GLA], 3), "mixers has 2 entries, which do not repeat to fill 3 layers"),
        (lambda: small_config([]), "mixers has 0 entries"),
        (lambda: small_config("gdn"), "Config.mixers must be a MixerConfig or a sequence"),
        (lambda: small_config(num_layers=0), "Config.num_layers must be an integer ≥ 1, got 0"),
        (lambda: models.GatedDeltaNetConfig(output_gate="tanh"), "output_gate must be 'silu' or 'sigmoid' or None"),
        (lambda: models.KimiDeltaAttentionConfig(lower_bound=5), "lower_bound must be negative"),
        (lambda: models.MixerConfig.from_dict({"kind": "lstm"}), "kind must be one of .*, got 'lstm'"),
        (lambda: models.MixerConfig.from_dict(GDN.to_dict() | {"colour": 1}), "colour"),
    ],
)
def test_bad_fields_are_named(create, message):
    with pytest.raises(ValueError, match=message):
        create()
