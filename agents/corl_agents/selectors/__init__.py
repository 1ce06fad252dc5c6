"""The reference selectors. `corl_agents.learned` defines their interface."""
