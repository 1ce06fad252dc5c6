import warnings
from dataclasses import replace

import pytest
import torch
from support import make_task

from corl_bench import AgentError
from corl_bench.core.memory import dumps, loads
from corl_bench.runs.error_hints import explain_agent_errors


@pytest.mark.parametrize("name", ["module", "optimizer"])
def test_state_dict_from_memory_raises_an_error_whose_fix_loads_it(name):
    module = torch.nn.Linear(2, 2)
    optimizer = torch.optim.Adam(module.parameters())
    module(torch.ones(2)).sum().backward()
    optimizer.step()
    namespace = {"torch": torch, "module": module, "optimizer": optimizer}
    namespace["saved"] = loads(dumps(namespace[name].state_dict()))
    with pytest.raises(AgentError, match="Memory returns every array") as error, explain_agent_errors("learning"):
        namespace[name].load_state_dict(namespace["saved"])
    for line in str(error.value).partition("before loading it:\n")[2].splitlines():
        exec(line.strip(), namespace)
    assert f"{name}.load_state_dict" in line


@pytest.mark.parametrize("use_array", [torch.zeros(2).copy_, torch.relu, lambda array: array.to("cpu")])
def test_array_in_place_of_a_tensor_raises_an_error_with_the_conversion(use_array):
    with pytest.raises(AgentError, match=r"torch\.tensor\(array\)\.$"), explain_agent_errors("learning"):
        use_array(torch.zeros(2).numpy())


def test_report_of_a_tensor_with_gradients_logs_its_value_without_a_warning(request):
    reports = []
    request.addfinalizer(lambda: torch.set_warn_always(False))
    torch.set_warn_always(True)
    task = replace(make_task(), report_callback=lambda *arguments: reports.append(arguments))
    with warnings.catch_warnings(record=True, action="always") as caught:
        task.report(1, loss=torch.ones((), requires_grad=True) * 2)
    assert (reports, caught) == ([(1, None, {"loss": 2.0})], [])
