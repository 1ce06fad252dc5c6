"""The reference agents by name."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from corl_agents import mechanisms
from corl_agents.anchor_shared import AnchorShared
from corl_agents.atari.baselines import OfflineDQN, SeparateTeachers
from corl_agents.atari.distillation import QDistill, QDistillPaper, QFineTune
from corl_agents.compact import CompactBC
from corl_agents.continual import LONG_TRAINING, OER, Anchor, Continual, Parts
from corl_agents.dispatch import ActionSpaceDispatcher
from corl_agents.guards import Mechanism
from corl_agents.learned import Selector
from corl_agents.selectors import baselines
from corl_agents.selectors.mbes import MBES
from corl_agents.separate import Separate
from corl_agents.storage import DatasetPairStorage, DatasetStorage, TransitionStorage
from corl_bench import Agent
from corl_bench.errors import unknown_name

Factory = Callable[..., Agent]

SELECTORS: dict[str, Selector] = {
    "mbes": MBES(),
    "random": baselines.select_randomly,
    "reward": baselines.select_by_return,
    "surprise": baselines.select_by_surprise,
    "coverage": baselines.Coverage(),
    "match": baselines.select_by_match,
    "model": baselines.select_by_model,
}
REPLAY_MECHANISMS: dict[str, Mechanism] = {
    "dbc": mechanisms.DualCloning(),
    "bc": mechanisms.Cloning(),
    "gem": mechanisms.GEM(),
    "agem": mechanisms.AGEM(),
}


def _bind_factory(description: str, factory: Factory, *parts: Any, **options: Any) -> Factory:
    bound_factory = partial(factory, *parts, **options)
    bound_factory.__doc__ = description
    return bound_factory


def _define_continual(
    name: str, description: str, mechanism: Mechanism, long_parts: Parts | None = None, **parts: Any
) -> Factory:
    return _bind_factory(description, Continual.from_parts, {"mechanism": mechanism, **parts}, long_parts, name=name)


_FINE_TUNING, _RANDOM = mechanisms.FineTuning(), baselines.select_randomly

AGENTS: dict[str, Factory] = {
    "oer": OER,
    "anchor": Anchor,
    "anchor-shared": AnchorShared,
    "compact-bc": CompactBC,
    "er": _define_continual(
        "er", "Experience replay: random rows, and a cloning loss added to the actor's.",
        REPLAY_MECHANISMS["bc"], selector=_RANDOM, long_parts={"mechanism": mechanisms.Cloning(replay_weight=0.3)},
    ),
    "finetune": _bind_factory(
        "Learns each task in turn, with no mechanism against forgetting. MuJoCo and Atari.",
        ActionSpaceDispatcher, _define_continual("finetune", "", _FINE_TUNING), QFineTune, name="finetune",
    ),
    "separate": _bind_factory(
        "One network per task. On Atari, the teachers themselves.", ActionSpaceDispatcher, Separate, SeparateTeachers
    ),
    "multitask": _define_continual(
        "multitask", "Stores every dataset and trains on all of them jointly. Needs the unlimited budget.",
        _FINE_TUNING, selector=_RANDOM, storage=DatasetStorage(),
        long_parts={"mechanism": mechanisms.Cloning(), "storage": DatasetPairStorage()},
    ),
    "transition-replay": _define_continual(
        "transition-replay", "Replays random stored transitions through the RL losses.",
        _FINE_TUNING, selector=_RANDOM, storage=TransitionStorage(),
        long_parts={"storage": TransitionStorage(buffer_rows=1_000)},
    ),
    "ewc": _define_continual(
        "ewc", "Elastic weight consolidation.", mechanisms.EWC(), long_parts={"mechanism": mechanisms.EWC(10.0)}
    ),
    "si": _define_continual("si", "Synaptic intelligence.", mechanisms.SI()),
    "packnet": _define_continual(
        "packnet", "Prunes the weights and freezes a subset per task.", mechanisms.PackNet(),
        long_parts={"mechanism": mechanisms.PackNet(None), "training": replace(LONG_TRAINING, embedding_size=0)},
    ),
    "q-distill": QDistill,
    "q-distill-paper": QDistillPaper,
    "offline-dqn": OfflineDQN,
}  # fmt: skip

# Every pairing. EWC and SI have no buffer, so the paper's "MBES+EWC" is plain EWC.
_PAIRING_ALIASES = {"mbes+dbc": "oer", "random+bc": "er"}
_PAIRING_ALIASES |= {f"{selector_name}+{name}": name for selector_name in SELECTORS for name in ("ewc", "si")}
AGENTS |= {
    f"{selector_name}+{name}": _define_continual(f"{selector_name}+{name}", "", mechanism, selector=selector)
    for selector_name, selector in SELECTORS.items()
    for name, mechanism in REPLAY_MECHANISMS.items()
}
AGENTS |= {pairing: _bind_factory("", AGENTS[name]) for pairing, name in _PAIRING_ALIASES.items()}


def make(name: str, /, **options: Any) -> Agent:
    """Return a new reference agent.

    Args:
        name: One of the names that `corl-bench list` shows, in any letter case.
        options: The agent's options, which docs/reference-agents.md lists.

    Raises:
        UsageError: if the name or an option is unknown, or an option's value is invalid.
    """
    factory = AGENTS.get(str(name).strip().lower())
    if factory is None:
        raise unknown_name("agent", name, AGENTS)
    return factory(**options)
