"""Short runs of the applications in examples/, against their known answers."""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import plait

EXAMPLES = Path(__file__).parent.parent / "examples"
HARTREE_FOCK_HELIUM = -2.86168


def load(name):
    spec = importlib.util.spec_from_file_location(name, EXAMPLES / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(autouse=True)
def as_a_script(seeded_float64, tmp_path, monkeypatch):
    torch.set_default_dtype(torch.float32)
    monkeypatch.chdir(tmp_path)


def is_plot(path):
    return Path(path).read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("name", ["trap", "helium", "lithium"])
def test_local_energy_and_score_match_autograd(name):
    torch.set_default_dtype(torch.float64)
    example = load("monte_carlo")
    system = example.SYSTEMS[name]
    net = example.Wavefunction(system)
    torch.nn.init.normal_(net.orbitals.weight)
    walkers = torch.randn(4, len(system.spins), system.dimensions)
    energies = plait.vmap(lambda x: example.local_energy(system, net, x))(walkers)
    scores = plait.vmap(lambda x: example.score(net, x))(walkers)
    for x, energy, score in zip(walkers, energies, scores):
        second = torch.autograd.functional.hessian(lambda x: net(x).exp(), x)
        kinetic = -second.reshape(x.numel(), -1).trace() / (2 * net(x).exp())
        torch.testing.assert_close(energy, kinetic + example.potential(system, x))
        grads = torch.autograd.grad(net(x), list(net.parameters()))
        torch.testing.assert_close(score, torch.cat([grad.flatten() for grad in grads]))


def test_blocked_error_sees_through_correlation():
    series = torch.randn(512).repeat_interleave(16)
    assert load("monte_carlo").blocked_error(series) == pytest.approx(512**-0.5, rel=0.3)


def test_trapped_fermions_reach_the_exact_energy_in_fewer_steps_than_by_adam(capsys):
    options = ["--steps=120", "--measurements=64", "--adam=0.03"]
    energy, error = load("monte_carlo").main(["trap", *options])
    (steps,) = re.findall(r"takes (\d+) steps to reach Adam's best of 120", capsys.readouterr().out)
    assert int(steps) < 60
    assert energy == pytest.approx(8, abs=2e-3)
    assert error < 1e-3
    assert is_plot("monte_carlo.png")


def test_helium_beats_hartree_fock_under_torchrun():
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    script = [EXAMPLES / "monte_carlo.py", "helium", "--steps=60", "--measurements=64"]
    run = subprocess.run([*launch, *local, *script], capture_output=True, text=True, timeout=600)
    assert run.returncode == 0, run.stderr
    (energy,) = map(float, re.findall(r"energy +(\S+)", run.stdout))
    assert -2.9037 - 0.005 < energy < HARTREE_FOCK_HELIUM - 0.03
    assert is_plot("monte_carlo.png")


def test_poisson_network_nears_the_closed_form():
    assert load("poisson").main(["--steps=70", "--plot=elsewhere.png"]) < 1e-2
    assert is_plot("elsewhere.png")


def test_private_training_matches_opacus():
    difference, epsilon, accuracy = load("private_training").main(["--steps=30"])
    assert difference < 1e-4
    assert epsilon == pytest.approx(4, abs=0.02)
    assert accuracy["plait"] == pytest.approx(accuracy["Opacus"], abs=0.003)
    assert accuracy["plait"] > 0.5
    assert is_plot("private_training.png")


@pytest.mark.filterwarnings("error:.*compile")
def test_compiled_training_on_forces_follows_eager_training(caplog):
    example = load("interatomic_potential")
    with caplog.at_level("INFO", "plait"):
        error, losses = example.main(["--steps=60"])
    assert sum(message.startswith("Traced") for message in caplog.messages) <= 4
    assert error < 0.3
    assert is_plot("interatomic_potential.png")
    assert losses == pytest.approx(example.main(["--steps=60", "--eager"])[1], rel=0.01)
