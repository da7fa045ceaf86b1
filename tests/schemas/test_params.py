import pytest

from ageline.cli.params_file import format_params_yaml
from ageline.schemas.errors import AgelineError
from ageline.schemas.params import Params, load_params
from support.paths import REPOSITORY_ROOT


@pytest.mark.parametrize(
    ("params_yaml", "message"),
    [
        ("dldl: {epoch: 3}", "unknown key 'epoch'; did you mean 'epochs'"),
        ("Sources: {}", "did you mean 'sources'"),
        ("dldl: {epochs: 0}", "dldl.epochs: .*found 0"),
        ("dldl: {learning_rate: .nan}", "dldl.learning_rate"),
        ("split: {val: 0.5, test: 0.5}", "must sum to less than 1"),
        ("sources: {My Faces: {kind: table, path: a}}", "lower-case letters"),
        ("sources: {all: {kind: table, path: a}}", "reserved for the totals"),
        ("sources: {a: {kind: table}}", "sources.a.path"),
        ("scoring: {age_groups: [0, 10, 5]}", "start at 0 and be strictly increasing"),
        ("dldl:\n  seed: 1\n  seed: 2", "line 3.*duplicate key"),
        ("dldl:\n\tseed: 1", "line 2"),
        ("dcp: {transfers: {a: {source: {race: x}, target: {}}}}", "unknown key 'race'"),
        ("dcp: {transfers: {a: {source: {gender: Male}, target: {gender: [male]}}}}", "must differ from source"),
        ("dcp: {transfers: {A b: {source: {}, target: {gender: male}}}}", "lower-case letters"),
        ("- a", "block of `name: value` lines"),
    ],
)
def test_invalid_params_are_reported(workspace, params_yaml, message):
    workspace.params_path.write_text(params_yaml)
    with pytest.raises(AgelineError, match=message):
        load_params(workspace.params_path)


def test_default_params_round_trip(workspace):
    workspace.params_path.write_text(format_params_yaml(Params()))
    assert load_params(workspace.params_path) == Params()


def test_repository_params_are_defaults_with_agfw_first():
    sources = load_params(REPOSITORY_ROOT / "params.yaml").sources
    assert (REPOSITORY_ROOT / "params.yaml").read_text().endswith(format_params_yaml(Params()).split("\n\n", 1)[1])
    assert next(iter(sources)) == "agfw"
    assert all(source.optional for source in sources.values() if source.kind in ("agfw", "utkface"))
