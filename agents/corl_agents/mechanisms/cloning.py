"""Behaviour cloning on replayed state-action pairs (Section 4.2 of the OER paper), and plain fine-tuning."""

from pydantic import NonNegativeFloat
from pydantic.dataclasses import dataclass
from torch import Tensor
from torch.func import grad

from corl_agents.adam import Adam
from corl_agents.guards import Guard, Replay, Start
from corl_agents.networks import Params, clone
from corl_agents.options import STRICT
from corl_agents.policies import act, select_head


@dataclass(frozen=True, config=STRICT)
class FineTuning:
    """Trains the policy on the backbone's loss alone."""

    def start(self, start: Start) -> Guard:
        return Guard(start.policy)


@dataclass(frozen=True, config=STRICT)
class Cloning:
    """BC: one policy minimises the backbone's loss plus a cloning loss on the replayed pairs (Fig. 3a)."""

    replay_weight: NonNegativeFloat = 1.0
    """Lambda_r, the weight of the cloning loss. A higher value reduces both forgetting and the fit to the new task."""

    def start(self, start: Start) -> Guard:
        return _CloningGuard(start.policy, self.replay_weight)


class _CloningGuard(Guard):
    traceable = True

    def __init__(self, policy: Params, replay_weight: float) -> None:
        super().__init__(policy)
        self.replay_weight = replay_weight

    def penalty(self, trained: Params, replay: Replay) -> Tensor:
        return self.replay_weight * replay.errors(trained).mean()


@dataclass(frozen=True, config=STRICT)
class DualCloning(Cloning):
    """DBC: the backbone trains a separate policy mu, and the continual policy clones mu and the buffer (Fig. 3b)."""

    def start(self, start: Start) -> Guard:
        return _DualCloningGuard(start, self.replay_weight)


class _DualCloningGuard(Guard):
    traceable = True

    def __init__(self, start: Start, replay_weight: float) -> None:
        super().__init__(start.policy)
        self.trained = clone(select_head(start.policy))  # mu
        self.optimizers = [Adam(self.policy, start.learning_rate)]
        self.replay_weight = replay_weight

    def after_step(self, observations: Tensor, actions: Tensor, replay: Replay) -> None:
        def compute_loss(policy: Params) -> Tensor:  # Eq. 4
            current_task_loss = (act(policy, observations) - actions).square().mean()
            return current_task_loss + self.replay_weight * replay.errors(policy).mean()

        self.optimizers[0].step(grad(compute_loss)(self.policy))
