"""Reference agents for corl_bench."""

from corl_agents.atari.distillation import QDistill
from corl_agents.continual import OER, Anchor, Continual
from corl_agents.registry import make
from corl_agents.separate import Separate

__all__ = ["OER", "Anchor", "Continual", "QDistill", "Separate", "make"]
