"""A seeded sample of the sweep in tools/sweep_operators.py."""

import random

import pytest
import torch
from operator_checks import (
    CHECKS,
    ENTRIES,
    ERROR_CHECKS,
    cases_of,
    error_samples_of,
    outcome,
    plain_random_entries,
)

import plait

# One entry for each family of batching rules and each kind of definition.
REPRESENTATIVES = [
    *("sort", "fft.rfft2", "linalg.svd", "linalg.lu_solve", "searchsorted", "atan2", "median"),
    *("scatter_reduce.prod", "masked_scatter", "logcumsumexp", "nn.functional.max_pool2d"),
    *("nn.functional.interpolate.bilinear", "nn.functional.grid_sample", "nn.functional.bilinear"),
    *("nn.functional.conv_transpose2d", "nn.functional.embedding", "nn.functional.group_norm"),
]
SMOOTH = [name for name, entry in ENTRIES.items() if "." not in name and entry.supports_autograd]
# The draw depends on PyTorch's catalogue. A loop is no oracle for the random numbers of `normal`.
DRAWN = [name for name in random.Random(0).sample(sorted(SMOOTH), 10) if name != "normal"]
# Each entry takes only some of these checks, to keep the tests quick.
IN_TURN = [key for key in CHECKS if ":" in key or key in ("vjp(jvp)", "jvp(jvp)")]
ALWAYS = [key for key in CHECKS if key not in IN_TURN]


def verdicts(name, dtype=None, checks=CHECKS):
    with plain_random_entries():
        (case,) = cases_of(ENTRIES[name], 1, dtype)
        return {key: outcome(CHECKS[key], case) for key in checks}


def require_passes(found):
    assert found["vmap"][0] == "passed"
    assert {key: x for key, x in found.items() if x[0] not in ("passed", "skipped")} == {}


@pytest.mark.parametrize("name", REPRESENTATIVES + DRAWN)
@pytest.mark.sweep
def test_entry_passes_without_a_loop(name):
    require_passes(verdicts(name, checks=ALWAYS + random.Random(name).sample(IN_TURN, 2)))


@pytest.mark.parametrize("name", ["nanmedian", "floor_divide", "digamma"])
def test_entry_passes_on_operands_that_the_function_makes(name):
    require_passes(verdicts(name, checks=["vmap", *(key for key in CHECKS if ":" in key)]))


@pytest.mark.parametrize("name", ["linalg.qr", "pow", "var", "nn.functional.conv1d", "sgn"])
def test_complex_entry_passes(name):
    require_passes(verdicts(name, torch.complex128, ["vmap", "vjp", "jvp", "jvp(vjp)", "jet"]))


@pytest.mark.parametrize("key", CHECKS)
def test_each_check_notices_a_wrong_answer(key, monkeypatch):
    def spoiled(transform):
        def run(fn, *args, **kwargs):
            return transform(lambda *xs: tuple(1.01 * y for y in fn(*xs)), *args, **kwargs)

        return run

    for name in ["compile"] if key.endswith(":sizes") else ["vmap", "vjp", "jvp", "jet"]:
        monkeypatch.setattr(plait, name, spoiled(getattr(plait, name)))
    assert verdicts("mul", checks=[key])[key][0] == "wrong"


@pytest.mark.parametrize("name", ["gather", "cat", "aminmax", "masked_fill", "multinomial"])
def test_entry_raises_on_its_error_inputs(name):
    with plain_random_entries():
        samples = error_samples_of(ENTRIES[name])
        for check in ERROR_CHECKS.values():
            assert {outcome(check, sample)[0] for sample in samples} - {"skipped"} == {"passed"}


@pytest.mark.parametrize("key", ERROR_CHECKS)
def test_each_check_notices_a_missing_error(key, monkeypatch):
    for name in "vmap", "grad", "compile":
        monkeypatch.setattr(plait, name, lambda fn, **_: lambda *args: None)
    sample, *_ = error_samples_of(ENTRIES["gather"])
    assert outcome(ERROR_CHECKS[key], sample)[0] == "wrong"
