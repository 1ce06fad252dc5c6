"""One agent name for a baseline that has a MuJoCo and an Atari implementation."""

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium

from corl_agents.compilation.step import PRELOAD_MODULES
from corl_bench import Dataset, Memory, Policy, Task, UsageError
from corl_bench.core.agent import Track, can_learn_batch


class ActionSpaceDispatcher:
    """An agent that delegates each call to the implementation for the task's action space.

    Args:
        continuous: The factory of the agent for continuous actions.
        discrete: The factory of the agent for discrete actions.
        options: Passed to both factories.

    Raises:
        UsageError: if both factories reject `options`. If one does, its error is raised on a task that needs it.
    """

    preload_modules = PRELOAD_MODULES

    def __init__(self, continuous: Callable[..., Any], discrete: Callable[..., Any], **options: Any) -> None:
        self.agents: dict[str, Any] = {}
        self.error_messages: dict[str, str] = {}
        for space_type, factory in (("continuous", continuous), ("discrete", discrete)):
            try:
                self.agents[space_type] = factory(**options)
            except UsageError as error:
                self.error_messages[space_type] = str(error)
        if not self.agents:
            raise UsageError(f"{self.error_messages['continuous']}\nOn Atari: {self.error_messages['discrete']}")
        self.role = getattr(next(iter(self.agents.values())), "role", None)
        versions = [agent.version for agent in self.agents.values()]
        self.version = None if None in versions else max(versions)

    @property
    def name(self) -> str:
        """The longer name, since an option may be one agent's default and not the other's."""
        return str(max((agent.name for agent in self.agents.values()), key=len))

    def configure_for_track(self, track: Track) -> Any:
        """Return the agent to run on `track`. The long track has only continuous actions."""
        if track == "paper" or "continuous" not in self.agents:
            return self
        return self.agents["continuous"].configure_for_track(track)

    def get_options(self) -> dict[str, Any]:
        """Return the options of both agents. Those of the discrete one start with "atari."."""
        prefixes = {"continuous": "", "discrete": "atari."}
        return {
            prefixes[space_type] + option: value
            for space_type, agent in self.agents.items()
            for option, value in agent.get_options().items()
        }

    def _select_agent(self, task: Task) -> Any:
        space_type = "discrete" if isinstance(task.action_space, gymnasium.spaces.Discrete) else "continuous"
        if space_type in self.error_messages:
            raise UsageError(self.error_messages[space_type])
        return self.agents[space_type]

    def validate(self, task: Task) -> None:
        """Raise `UsageError` if the agent for the action space of `task` rejects the options or the task."""
        self._select_agent(task).validate(task)

    def learn(self, task: Task, data: Dataset, memory: Memory) -> Memory:
        """Return the selected agent's memory after it learns `task`."""
        return dict(self._select_agent(task).learn(task, data, memory))

    def learn_batch(self, tasks: Sequence[Task], data: Sequence[Dataset], memories: Sequence[Memory]) -> list[Memory]:
        """Return what `learn` returns for each seed. An agent without `learn_batch` learns them in turn."""
        if can_learn_batch(agent := self._select_agent(tasks[0])):
            return list(agent.learn_batch(tasks, data, memories))
        return list(map(self.learn, tasks, data, memories, strict=True))

    def policy(self, task: Task, memory: Memory) -> Policy:
        """Return the selected agent's policy for `task`."""
        policy: Policy = self._select_agent(task).policy(task, memory)
        return policy
