"""Compiled steps against eager ones, and the fallback to eager execution."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from support.agents import (
    make_trainer,
    needs_cuda,
)

from corl_agents.compilation.matmul_mode import MatmulPrecisionMode
from corl_agents.compilation.step import CompiledStep, is_traceable
from corl_agents.guards import Guard
from corl_agents.mechanisms import AGEM, EWC, GEM, SI, Cloning, DualCloning, FineTuning, PackNet


@pytest.mark.slow
@pytest.mark.parametrize(("mechanism", "traceable"), [(DualCloning(), True), (GEM(), True), (FineTuning(), False)])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_compiled_step_in_float32_equals_the_eager_step(mechanism, traceable, device):
    eager, compiled = (make_trainer(mechanism, index=1, device=device) for _ in range(2))
    train_step = CompiledStep(compiled.train_step, traceable=traceable)
    for _ in range(10):
        torch.testing.assert_close(
            train_step(*compiled.sample_batches()), eager.train_step(*eager.sample_batches()), atol=1e-4, rtol=1e-4
        )
    assert train_step.is_compiled
    torch.testing.assert_close(compiled.guard.policy, eager.guard.policy, atol=1e-4, rtol=0)
    torch.testing.assert_close(compiled.learners[0].target_critics, eager.learners[0].target_critics, atol=1e-4, rtol=0)


@pytest.mark.parametrize("shape", [(), (1,), (3,)])
def test_matmul_precision_mode_with_bfloat16_rounds_wide_products_and_their_gradients(shape):
    rng = torch.Generator().manual_seed(0)
    left, right, output_gradient = (
        torch.randn(*shape, *sizes, generator=rng) for sizes in ((20, 30), (30, 40), (20, 40))
    )

    def multiply_rounded(a, b):
        return (a.bfloat16().double() @ b.bfloat16().double()).bfloat16().float()

    with MatmulPrecisionMode(torch.bfloat16):
        product, vjp_fn = torch.func.vjp(torch.matmul, left, right)
        gradients, narrow_product = vjp_fn(output_gradient), left @ right[..., :15]
    expected = (
        multiply_rounded(left, right),
        multiply_rounded(output_gradient, right.mT),
        multiply_rounded(left.mT, output_gradient),
    )
    for actual, expected_value in zip((product, *gradients), expected, strict=True):
        assert actual.dtype == torch.float32 and (actual == expected_value).float().mean() > 0.99
    assert torch.equal(narrow_product, left @ right[..., :15])


@pytest.mark.slow
def test_compiled_step_in_bfloat16_is_nearer_to_eager_bfloat16_than_to_float32(monkeypatch):
    monkeypatch.setattr("corl_agents.compilation.step.get_matmul_dtype", lambda device: torch.bfloat16)
    float32, eager, compiled = (make_trainer(DualCloning(), index=1) for _ in range(3))
    train_step = CompiledStep(compiled.train_step, traceable=True, bfloat16=True)
    for _ in range(10):
        train_step(*compiled.sample_batches())
        float32.train_step(*float32.sample_batches())
        with MatmulPrecisionMode(torch.bfloat16):
            eager.train_step(*eager.sample_batches())

    def compute_distance(other):
        return (compiled.guard.policy["weight1"] - other.guard.policy["weight1"]).abs().mean()

    assert train_step.is_compiled
    assert compute_distance(eager) < compute_distance(float32) / 3
    assert compute_distance(float32) < 1e-3


@pytest.mark.slow
def test_compiled_step_without_a_compiler_runs_eagerly_once_per_call(tmp_path):
    script = """
import torch
from corl_agents.compilation.step import CompiledStep
for traceable in (True, False):
    total = torch.zeros(2)
    train_step = CompiledStep(lambda x: (total.add_(x).sum(),), traceable=traceable)
    assert [float(train_step(torch.ones(2))[0]) for _ in range(3)] == [2, 4, 6] and not train_step.is_compiled
"""
    environment = {**os.environ, "CXX": str(tmp_path / "none"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    process = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert "without compilation" in process.stderr


@pytest.mark.parametrize("mechanism", [FineTuning(), Cloning(), DualCloning(), GEM(), AGEM(), EWC(), SI(), PackNet()])
def test_is_traceable_with_reference_parts_returns_true(mechanism):
    trainer = make_trainer(mechanism)
    assert is_traceable(trainer.guard) and is_traceable(trainer.learners[0])


@pytest.mark.parametrize(("attributes", "expected"), [({}, False), ({"traceable": True}, True)])
def test_trainer_with_a_guard_subclass_traces_only_if_the_subclass_declares_it(monkeypatch, attributes, expected):
    def record_options(step, *, traceable, **options):
        recorded_values.append(traceable)
        return step

    guard_class, recorded_values = type("CustomGuard", (Guard,), attributes), []
    monkeypatch.setattr("corl_agents.compilation.seed_batching.CompiledStep", record_options)
    make_trainer(SimpleNamespace(start=lambda start: guard_class(start.policy)), steps=2).train(dict)
    assert recorded_values == [expected]


@pytest.mark.parametrize(
    ("module_name", "traceable"), [("corl_agents.compilation.tracing", True), ("torch._dynamo.exc", False)]
)
def test_compiled_step_with_a_failing_import_runs_eagerly_once_per_call(monkeypatch, module_name, traceable):
    monkeypatch.setitem(sys.modules, module_name, None)
    total = torch.zeros(2)
    step = CompiledStep(lambda x: (total.add_(x).sum(),), traceable=traceable)
    with pytest.warns(UserWarning, match="without compilation"):
        assert [float(step(torch.ones(2))[0]) for _ in range(3)] == [2, 4, 6]
    assert not step.is_compiled


def test_compiled_step_that_raises_while_traced_propagates_the_error_and_is_not_repeated():
    total = torch.zeros(2)
    with pytest.raises(IndexError):
        CompiledStep(lambda x: (total.add_(x)[2],), traceable=True)(torch.ones(2))
    assert total.tolist() == [1, 1]
