"""What is known of an agent before it runs: its label, version, options and code."""

import argparse
import enum
import functools
import json
import os
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import Linear

import corl_agents
from corl_agents.backbones import TD3BC
from corl_agents.mechanisms import Cloning, DualCloning
from corl_agents.registry import AGENTS
from corl_bench.runs.fingerprint import AgentFingerprint
from corl_bench.utils.credentials import redact_credentials
from corl_bench.workers.supervisor import run_isolated

SCRIPT = """
import dataclasses, enum, functools, numpy as np
from corl_bench.runs.fingerprint import AgentFingerprint

SCALE = 0.5

class Mode(enum.Enum):
    FAST = 1

@functools.cache
def get_size():
    return 6

@dataclasses.dataclass
class Mine:
    tags: frozenset = frozenset({"a", "b", "c"})
    mode: Mode = Mode.FAST

    def learn(self, task, data, memory):
        class Inner:
            size = 1
        return {"action": np.full(get_size(), SCALE * Inner.size)}

print(AgentFingerprint.from_agent(Mine()).inputs)
"""


def get_inputs(agent):
    return AgentFingerprint.from_agent(agent).inputs


def get_record(agent):
    return AgentFingerprint.from_agent(agent).record


def test_a_scripts_fingerprint_depends_on_its_code_alone():
    def fingerprint_script(script, hash_seed="1"):
        environment = {**os.environ, "PYTHONHASHSEED": hash_seed}
        return subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)

    expected = fingerprint_script(SCRIPT)
    documented = SCRIPT.replace("class Inner:", 'class Inner:\n            """Text."""').replace(
        "def get_size():", 'def get_size():\n    """Text."""'
    )
    assert fingerprint_script(f"# A comment.\nseed = 3\n{documented}", hash_seed="2") == expected
    for old, new in [("SCALE = 0.5", "SCALE = 0.6"), ("SCALE * ", "SCALE + "), ("return 6", "return 7")]:
        assert fingerprint_script(SCRIPT.replace(old, new)) != expected


def test_reading_annotations_does_not_change_a_fingerprint():
    class Local(Linear):
        gain: float = 1.0

    before = get_inputs(Local())
    assert Local.__annotations__ == {"gain": float}
    assert get_inputs(Local()) == before


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (1, 1.5),
        (float("inf"), float("nan")),
        ({"a": [1]}, {"a": [2]}),
        ({"observation_key": "camera_0"}, {"observation_key": "camera_1"}),
        ("sort_key=reward", "sort_key=length"),
        (np.zeros(100), np.arange(100.0)),
        (torch.zeros(2), torch.ones(2)),
        (torch.float32, torch.float16),
        (torch.nn.ReLU, torch.nn.Tanh),
        (torch.nn.Dropout(0.1), torch.nn.Dropout(0.2)),
        (np.sin, np.cos),
        (Path("a"), Path("b")),
        (functools.partial(max, 1), functools.partial(max, 2)),
        (lambda x: x + 1, lambda x: x + 2),
    ],
)
def test_any_kind_of_option_tells_agents_apart(first, second):
    assert get_inputs(Linear(first)) == get_inputs(Linear(first)) != get_inputs(Linear(second))
    assert get_record(Linear(first)).options != get_record(Linear(second)).options


class Mode(enum.Enum):
    FAST = 1
    EXACT = 2


@dataclass
class IQL:
    beta: float = 3.0

    def start(self): ...


@dataclass
class CQL:
    weight: float = 1.0

    def start(self): ...


@dataclass
class LoraIQL:
    rank: int = 4
    hidden: tuple = (8, 8)
    backbone: object = field(default_factory=IQL)
    activation: object = np.tanh
    mode: Mode = Mode.FAST
    seed: int = 0
    api_key: str | None = None


class Named:
    def __init__(self, rank=4, name="lora"):
        self.rank, self.name = rank, name


class Subclass(corl_agents.OER):
    pass


def select_nothing(learned, capacity): ...


@pytest.mark.parametrize(
    ("agent", "label"),
    [
        (LoraIQL(seed=3, api_key="abc"), "LoraIQL"),
        (LoraIQL(rank=2, hidden=[8, 4]), "LoraIQL[hidden=(8, 4), rank=2]"),
        (LoraIQL(backbone=IQL(beta=1.0)), "LoraIQL[beta=1.0]"),
        (LoraIQL(backbone=CQL(weight=2.0)), "LoraIQL[backbone=CQL, weight=2.0]"),
        (LoraIQL(activation=np.sin, mode=Mode.EXACT), "LoraIQL[activation=sin, mode=EXACT]"),
        (Named(rank=2), "lora[rank=2]"),
        (Named(rank=2, name="mine"), "mine"),
        (Subclass(replay_weight=2), "oer[replay_weight=2.0]"),
        (corl_agents.OER(backbone=TD3BC(alpha=1)), "oer[alpha=1.0]"),
        (corl_agents.make("er", backbone=IQL(beta=1.0)), "er[backbone=IQL, beta=1.0]"),
        (corl_agents.Continual(Cloning(), select_nothing), "continual[mechanism=Cloning, selector=select_nothing]"),
        (corl_agents.QDistill(remembers=False), "q-distill[remembers=False]"),
        (corl_agents.make("finetune", remembers=True), "finetune[remembers=True]"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_label_lists_what_differs_from_the_defaults(agent, label):
    assert get_record(agent).label == label


def test_every_reference_agent_declares_a_version():
    assert {factory().version for factory in AGENTS.values()} == {1}
    assert get_record(corl_agents.make("separate", hidden=[8])).version == 1


@pytest.mark.parametrize(
    "agent",
    [
        Subclass(),
        corl_agents.Continual(DualCloning(), select_nothing, name="oer"),
        corl_agents.make("separate", backbone=IQL()),
    ],
)
def test_an_agent_with_user_code_does_not_inherit_the_reference_version(agent):
    assert get_record(agent).version is None


@pytest.mark.parametrize(
    "option",
    [
        {"wandb_api_key": "s3cr3t-value"},
        {"accessToken": "s3cr3t-value"},
        {"wandb_key": "s3cr3t-value"},
        {"nested": [{"DB_PASSWORD": "s3cr3t-value"}]},
        argparse.Namespace(token="s3cr3t-value"),
        "postgres://user:s3cr3t-value@localhost/db",
        "hf_s3cr3t-valueAAAAAAAAAAAAAAAA",
    ],
)
def test_credentials_are_not_recorded(option):
    fingerprint = AgentFingerprint.from_agent(Linear(option))
    assert "s3cr3t" not in fingerprint.record.model_dump_json() + json.dumps(fingerprint.inputs)


@given(st.dictionaries(st.sampled_from(["tokenizer", "num_tokens", "pad_token", "key", "author"]), st.just("state")))
def test_ordinary_options_are_not_redacted(options):
    assert redact_credentials(options) == options


@pytest.mark.slow
def test_module_state_of_the_reference_agents_overrides_nothing_in_a_worker():
    names = ["oer", "anchor", "random+gem", "packnet", "ewc", "finetune", "separate", "q-distill", "offline-dqn"]
    states = [AgentFingerprint.from_agent(corl_agents.make(name)).module_state for name in names]
    assert all(state.values for state in states)
    assert run_isolated(lambda progress: [state.apply() for state in states]) == [{}] * len(names)
