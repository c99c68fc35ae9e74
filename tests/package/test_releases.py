"""What each release wrote opens in this one, and what was written against it still runs."""

import copy
import json
import pickle
import re

import pytest
import torch
from stored import (
    DATA,
    fused_step,
    nodes_of,
    public_callables,
    schemas,
    signatures,
    training_step,
    values_and_gradients,
)
from torch.export.passes import move_to_device_pass
from torch.utils._pytree import tree_leaves

import softmax_xent
from softmax_xent import _C
from softmax_xent._migrations import operators

RELEASES = sorted(folder for folder in DATA.iterdir() if folder.is_dir())
each_release = pytest.mark.parametrize("folder", RELEASES, ids=lambda folder: folder.name)


def each_file(pattern):
    files = [file for folder in RELEASES for file in sorted(folder.glob(pattern))]
    return pytest.mark.parametrize("file", files, ids=lambda f: f"{f.parent.name}-{f.stem}")


def expected(folder, name):
    return torch.load(folder / "expected.pt")[name]


@each_file("*.pt2")
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_an_exported_program(file, where):
    program = torch.export.load(file)
    inputs = [t.to(where) for t in program.example_inputs[0]]
    module = move_to_device_pass(program, where).module()
    with torch.device(where):
        actual = values_and_gradients(module, inputs)
    torch.testing.assert_close(actual, expected(file.parent, file.stem), check_device=False)


def test_the_programs_of_the_first_release_call_every_migrated_operator():
    programs = map(torch.export.load, DATA.glob("0.3.0/*.pt2"))
    targets = {str(node.target) for program in programs for node in nodes_of(program)}
    named = {target.split(".")[1] for target in targets if target.startswith("softmax_xent.")}
    assert named == {"vetted_labels", *operators.NAMES}
    assert len(named) == 13


def test_the_enum_values_that_programs_store():
    functions = "CROSS_ENTROPY LOGSUMEXP SOFTMAX LOG_SOFTMAX SOFTMAX_BACKWARD LOG_SOFTMAX_BACKWARD"
    names = f"{functions} BINARY HINGE COUNT DIVERGENCE FOCAL USER".split()
    assert [getattr(_C.Function, name) for name in names] == list(range(12))
    assert [_C.Reduction.NONE, _C.Reduction.MEAN, _C.Reduction.SUM] == [0, 1, 2]


@each_file("*.pt2")
def test_an_exported_program_compiles(file):
    program = torch.export.load(file)
    torch.compiler.reset()
    module = torch.compile(program.module(), backend="aot_eager")
    actual = values_and_gradients(module, program.example_inputs[0])
    torch.testing.assert_close(actual, expected(file.parent, file.stem))


@each_file("patched*.pt")
def test_a_patched_model(file):
    transformers = pytest.importorskip("transformers")
    model, tokens = torch.load(file, weights_only=False), expected(file.parent, "tokens")
    assert type(model.lm_head) is torch.nn.Linear
    torch.testing.assert_close(training_step(model, tokens), expected(file.parent, file.stem))
    output = model(tokens, labels=tokens)
    assert (output.logits is None) == ("with_logits" not in file.stem)
    assert (output.past_key_values is None) == ("wrapper" in file.stem)
    assert "wrapper" in file.stem or model.forward.__self__ is model
    for other in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        torch.testing.assert_close(training_step(other, tokens), training_step(model, tokens))

    softmax_xent.hf.unpatch(model)
    assert (type(model), type(model.lm_head)) == (transformers.LlamaForCausalLM, torch.nn.Linear)
    output = model(tokens, labels=tokens)
    assert (output.past_key_values is None) == ("wrapper" in file.stem)
    plain = torch.nn.functional.cross_entropy(output.logits[:, :-1].mT, tokens[:, 1:])
    torch.testing.assert_close(output.loss, plain)


@each_file("fused.pt")
def test_a_fused_model(file):
    model, tokens = torch.load(file, weights_only=False), expected(file.parent, "tokens")
    for each in model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        torch.testing.assert_close(fused_step(each, tokens), expected(file.parent, "fused"))
        assert "skipped its logits" in softmax_xent.explain(each[-1])
    softmax_xent.unfuse(model[-1])
    assert type(model(tokens)) is torch.Tensor


def test_this_release_has_stored_a_program_for_every_forward_operator():
    programs = map(torch.export.load, DATA.glob(f"{softmax_xent.__version__}/*.pt2"))
    named = {str(node.target) for program in programs for node in nodes_of(program)}
    stored_schemas = (DATA / softmax_xent.__version__ / "schemas.txt").read_text()
    forwards = set(re.findall(r"::(\w+_forward)\(", stored_schemas)) - set(operators.NAMES)
    assert forwards
    assert {f"softmax_xent.{name}.default" for name in forwards} <= named


@each_file("modules.pt")
def test_modules(file):
    actual = [values_and_gradients(*pair) for pair in torch.load(file, weights_only=False)]
    torch.testing.assert_close(actual, expected(file.parent, "modules"))


@each_file("schemas.txt")
def test_a_schema_only_gains_last_options_with_defaults(file):
    def earlier_forms(schema):
        yield schema
        while (shorter := re.sub(r", [\w?]+ \w+=[^,()]+\) ->", ") ->", schema)) != schema:
            yield (schema := shorter)

    known = {form for schema in schemas() for form in earlier_forms(schema)}
    gone = set(file.read_text().splitlines()) - known
    # No release has written a program that names this one.
    assert {schema.partition("(")[0] for schema in gone} <= {"softmax_xent::loss"}


@each_release
def test_stats(folder):
    stats = pickle.loads((folder / "stats.pickle").read_bytes())
    _, new = softmax_xent.cross_entropy(torch.zeros(3), torch.tensor(0), return_stats=True)
    assert type(stats) is type(new)
    for fields in [stats.logsumexp, stats.entropy, stats.argmax], tree_leaves(stats):
        torch.testing.assert_close(fields, expected(folder, "stats"), rtol=0, atol=0)


@each_release
def test_pickled_functions_and_classes_are_the_public_ones(folder):
    stored = pickle.loads((folder / "callables.pickle").read_bytes())
    assert len(stored) >= 19
    assert stored.items() <= public_callables().items()


@each_release
def test_signatures_only_grow(folder):
    for path, old in json.loads((folder / "signatures.json").read_text()).items():
        new = signatures()[path]
        positional = [row for row in old if "POSITIONAL" in row[1]]
        assert new[: len(positional)] == positional, path
        assert all(row in new for row in old), path
        added = [row for row in new if row not in old]
        assert all(kind.startswith("VAR") or default for _, kind, default in added), path
