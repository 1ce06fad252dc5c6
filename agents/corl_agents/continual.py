"""Agents composed of a backbone, a mechanism, a selector and a storage."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch

from corl_agents.backbones import TD3BC, Backbone, BehaviorCloning
from corl_agents.budgeting import shrink_buffers
from corl_agents.compilation.step import PRELOAD_MODULES
from corl_agents.guards import Mechanism, Start, SupportsRestrict
from corl_agents.learned import LearnedTask, Selector
from corl_agents.mechanisms import DualCloning
from corl_agents.options import collect_options, configure_parts, get_part_name, require_unlimited_budget
from corl_agents.policies import (
    export_policy,
    get_space_sizes,
    get_task_keys,
    initialize_policy,
    load_policy,
)
from corl_agents.quantization import dequantize_params, halve_precision, quantize_params
from corl_agents.replay import ReplayData
from corl_agents.selectors.baselines import select_randomly
from corl_agents.selectors.mbes import MBES
from corl_agents.storage import CentroidStorage, DatasetPairStorage, DatasetStorage, StateActionStorage, Storage
from corl_agents.training import CloningTrainer, Trainer, TrainingConfig, train_seeds
from corl_bench import Dataset, Memory, Policy, Task, UsageError
from corl_bench.core.agent import Track
from corl_bench.errors import unknown_name

Parts = Mapping[str, Any]
"""Role -> part."""

LONG_TRAINING = TrainingConfig(
    batch_size=64,
    replay_batch_size=128,
    input_noise=0.35,
    best_share=1.0,
    return_margin=0.5,
    embedding_size=4,
    shared_normalizer=True,
    equal_task_weights=True,
    bits=16,
    fit_budget=True,
)
_DEFAULT_PARTS: dict[Track, dict[str, Any]] = {
    "paper": {"training": TrainingConfig(), "backbone": TD3BC(), "storage": StateActionStorage()},
    "long": {
        "training": LONG_TRAINING,
        "backbone": BehaviorCloning(),
        "storage": StateActionStorage(buffer_rows=1_000),
    },
}
_OPTIONAL_PARTS = _DEFAULT_PARTS["paper"].keys()
_BACKBONES: dict[str, Backbone] = {"td3bc": TD3BC(), "bc": BehaviorCloning()}


class Continual:
    """An agent with one multi-task policy, composed of interchangeable parts.

    The defaults below are those of the paper's track. docs/long-track.md has those of the long track.

    Args:
        mechanism: The method that limits forgetting.
        selector: Chooses the rows to store. With None, the agent has no buffer.
        backbone: The offline RL algorithm. None is `TD3BC()`.
        storage: The format of the buffer. None is `StateActionStorage()`.
        training: The options of the training loop. None is `TrainingConfig()`.
        name: The agent's name in results, to which non-default options are appended.
        options: Each is set on the parts that have a field of its name.

    Raises:
        UsageError: if no part has one of the `options`, or its value is invalid.
    """

    version: int | None = 1
    preload_modules = (*PRELOAD_MODULES, "scipy.cluster.vq")

    def __init__(
        self,
        mechanism: Mechanism,
        selector: Selector | None = None,
        backbone: Backbone | None = None,
        storage: Storage | None = None,
        *,
        training: TrainingConfig | None = None,
        name: str = "continual",
        **options: Any,
    ) -> None:
        parts = {"mechanism": mechanism, "selector": selector, "backbone": backbone, "storage": storage}
        given_parts = {role: part for role, part in {**parts, "training": training}.items() if part is not None}
        if name == "continual":  # The default name does not identify the method, so the parts are appended to it.
            self._configure(name, {}, given_parts | options)
        else:
            self._configure(name, given_parts, options)

    @classmethod
    def from_parts(
        cls, standard_parts: Parts, long_parts: Parts | None = None, /, *, name: str, **options: Any
    ) -> Self:
        """Return an agent with `standard_parts`, and on the long track `long_parts`. An option may replace a part."""
        agent = cls.__new__(cls)
        agent._configure(name, standard_parts, options, long_parts)
        return agent

    def _configure(self, name: str, standard_parts: Parts, options: Parts, long_parts: Parts | None = None) -> None:
        self._standard_name = name
        self._options = {
            key: value for key, value in options.items() if value is not None or key not in _OPTIONAL_PARTS
        }
        self._parts_by_track = {"paper": standard_parts, "long": {**standard_parts, **(long_parts or {})}}
        if isinstance(backbone := options.get("backbone"), str):
            if backbone not in _BACKBONES:
                raise unknown_name("backbone", backbone, _BACKBONES)
            self._options["backbone"] = _BACKBONES[backbone]
        self._select_parts("paper")

    def configure_for_track(self, track: Track) -> Self:
        """Return a copy whose unspecified parts and options have their defaults for `track`."""
        if track == "paper":
            return self
        agent = copy(self)
        agent._select_parts(track)
        return agent

    def _select_parts(self, track: Track) -> None:
        parts = {**_DEFAULT_PARTS[track], "mechanism": None, "selector": None, **self._parts_by_track[track]}
        if self._options.get("selector", parts["selector"]) is None:
            parts["storage"] = None
        parts, self.name = configure_parts(parts, self._options, self._standard_name)
        self.training: TrainingConfig
        self.training, self.backbone, self.mechanism = parts["training"], parts["backbone"], parts["mechanism"]
        self.selector, self.storage = parts["selector"], parts["storage"]
        module_names = [getattr(part, "__module__", "") for part in parts.values() if part is not None]
        if not all(module_name.startswith("corl_agents.") for module_name in module_names):
            self.version = None  # The golden tests do not cover a user's part, so its code must identify the row.

    @property
    def role(self) -> str | None:
        """The agent's role in the tables: "joint" if it stores every dataset, and otherwise None."""
        return "joint" if isinstance(self.storage, DatasetStorage | DatasetPairStorage) else None

    def get_options(self) -> dict[str, Any]:
        """Return the name of each part, and the options of all parts."""
        parts = {role: getattr(self, role) for role in ("backbone", "mechanism", "selector", "storage")}
        part_names = {role: get_part_name(part) for role, part in parts.items()}
        return part_names | collect_options(self.training, *parts.values())

    def validate(self, task: Task) -> None:
        """Raise `UsageError` if the agent does not support the spaces or the budget of `task`."""
        get_space_sizes(task)
        if self.role == "joint":
            require_unlimited_budget(self.name, task)

    def learn(self, task: Task, data: Dataset, memory: Memory) -> Memory:
        """Train the policy in `memory` on `data`, and select the task's buffer.

        Returns:
            A memory with the keys "policy", "normalizers", "mechanism" and "replay".

        Raises:
            UsageError: if the selector returns anything but valid row indices.
        """
        return self._learn_seeds([task], [data], [memory])[0]

    def learn_batch(self, tasks: Sequence[Task], data: Sequence[Dataset], memories: Sequence[Memory]) -> list[Memory]:
        """Return what `learn` returns for each seed. If the update is compiled, one graph trains all of them."""
        return self._learn_seeds(tasks, data, memories)

    def _learn_seeds(self, tasks: Sequence[Task], data: Sequence[Dataset], memories: Sequence[Memory]) -> list[Memory]:
        trainers, snapshot_factories = zip(*map(self._make_trainer, tasks, data, memories, strict=True), strict=True)
        learned_tasks = train_seeds(trainers, snapshot_factories)
        return list(map(self._make_memory, learned_tasks, snapshot_factories, memories, strict=True))

    def _make_trainer(self, task: Task, data: Dataset, memory: Memory) -> tuple[Trainer, Callable[[], Memory]]:
        config, rng = self.training, torch.Generator(task.device).manual_seed(task.seed)
        stored_policy = dequantize_params(memory.get("policy", {}))
        policy = initialize_policy(stored_policy, task, config.hidden, rng, config.embedding_size)
        buffers, normalizers = memory.get("replay", {}), memory.get("normalizers", [])
        replay = self.storage.load_replay_data(buffers, task, policy, config.batch_size) if buffers else ReplayData({})
        guard = self.mechanism.start(Start(task, policy, config.actor_rate, self._load_mechanism_state(memory)))
        normalizer = normalizers[0] if normalizers and config.shared_normalizer else None
        trainer_class = CloningTrainer if isinstance(self.backbone, BehaviorCloning) else Trainer
        trainer = trainer_class(config, self.backbone, guard, task, data, replay, rng, normalizer)
        normalizers = normalizers if normalizer else [*normalizers, trainer.tensors.normalizer]

        def make_snapshot() -> Memory:
            return {
                "policy": quantize_params(export_policy(guard.policy, task.index), config.bits),
                "normalizers": normalizers,
                # Importances span more orders of magnitude than float16 has.
                "mechanism": guard.memory if config.bits == 32 else halve_precision(guard.memory, torch.bfloat16),
            }

        return trainer, make_snapshot

    def _make_memory(self, learned: LearnedTask, make_snapshot: Callable[[], Memory], memory: Memory) -> Memory:
        config, task, buffers = self.training, learned.task, memory.get("replay", {})
        if rows := self._select_rows(learned):
            buffer = self.storage.store_rows(learned, rows)
            buffers = {**buffers, task.index: buffer if config.bits == 32 else halve_precision(buffer, torch.float16)}
        new_memory = {**make_snapshot(), "replay": buffers, **self._make_extra_memory(learned, memory)}
        return shrink_buffers(new_memory, task) if config.fit_budget else new_memory

    def _load_mechanism_state(self, memory: Memory) -> Memory:
        state: Memory = memory.get("mechanism", {})
        return state if self.training.bits == 32 else dequantize_params(state)

    def _make_extra_memory(self, learned: LearnedTask, previous_memory: Memory) -> Memory:
        """Return the entries that a subclass adds to the memory."""
        return {}

    def _select_rows(self, learned: LearnedTask) -> list[int]:
        row_count = len(learned.data)
        if self.selector is None or not (capacity := min(self.storage.get_capacity(learned.task), row_count)):
            return []
        rows = np.asarray(self.selector(learned, capacity))
        if rows.ndim != 1 or rows.dtype.kind not in "iu" or not np.all((rows >= 0) & (rows < row_count)):
            raise UsageError(f"A selector must return row indices from 0 to {row_count - 1}, not {rows!r:.100}.")
        return list(rows[:capacity].tolist())

    def policy(self, task: Task, memory: Memory) -> Policy:
        """Return the policy in `memory` for `task`, or without a task label, for the task that was learned last."""
        weights, normalizers = dequantize_params(memory["policy"]), memory["normalizers"]
        index = len(weights[get_task_keys(weights)[0]]) - 1 if task.index is None else task.index
        if isinstance(self.mechanism, SupportsRestrict):
            weights = self.mechanism.restrict(weights, self._load_mechanism_state(memory), index)
        return load_policy(weights, index, normalizers[0 if self.training.shared_normalizer else index], task)


class OER(Continual):
    """Offline experience replay (Gai, Wang and He, 2023): MBES selects the buffer and DBC replays it."""

    def __init__(self, *, name: str = "oer", **options: Any) -> None:
        self._configure(name, {"mechanism": DualCloning(), "selector": MBES()}, options)


class Anchor(Continual):
    """DBC on the stable backbone, replaying noisy copies of k-means centroids, labelled by the incoming policy."""

    def __init__(self, *, name: str = "anchor", **options: Any) -> None:
        parts = {
            "mechanism": DualCloning(replay_weight=3.0),
            "selector": select_randomly,
            "backbone": TD3BC(stable=True),
            "storage": CentroidStorage(),
            "training": TrainingConfig(stable=True, replay_batch_size=128),
        }
        long_parts = {
            "mechanism": DualCloning(),
            "backbone": BehaviorCloning(),
            "storage": CentroidStorage(noise=0.5),
            "training": replace(LONG_TRAINING, embedding_size=0),
        }
        self._configure(name, parts, options, long_parts)
