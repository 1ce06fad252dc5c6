"""The selection of replay rows after a task is learned. workloads.py defines a workload."""

from workloads import make_synthetic_dataset, make_synthetic_task, make_workload


def make_selector_workload(config, selector_name):
    """Return selections of 1,000 rows by a selector. The dynamics model is trained beforehand, and is not timed."""
    from corl_agents import Continual
    from corl_agents.mechanisms import DualCloning
    from corl_agents.registry import SELECTORS

    selector_inputs = []

    def record_input(learned, capacity):
        selector_inputs.append(learned)
        return [0]

    Continual(DualCloning(), record_input).learn(make_synthetic_task(config), make_synthetic_dataset(config), {})
    assert selector_inputs[0].dynamics
    return make_workload(lambda: SELECTORS[selector_name](selector_inputs[0], 1000))
