"""The reference mechanisms. `corl_agents.guards` defines their interface."""

from corl_agents.mechanisms.cloning import Cloning, DualCloning, FineTuning
from corl_agents.mechanisms.importance import EWC, SI
from corl_agents.mechanisms.packnet import PackNet
from corl_agents.mechanisms.projection import AGEM, GEM

__all__ = ["AGEM", "EWC", "GEM", "SI", "Cloning", "DualCloning", "FineTuning", "PackNet"]
