"""Groups results by agent variant (name, options and version), and gives each variant a distinct label."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from corl_bench.results.schema import FIRST_TUNING_SEED, VOLATILE, AgentRecord, Result, find_conflict
from corl_bench.utils.formatting import format_label
from corl_bench.utils.hashing import hash_json


@dataclass
class Cluster:
    """Results whose signatures have no conflict."""

    signature: dict[str, Any] = field(default_factory=dict)
    results: list[Result] = field(default_factory=list)


@dataclass
class Variant:
    """The results of one agent configuration, from all tables."""

    key: str
    label: str
    qualifiers: list[str]
    """The reasons that its rows are not ranked, such as "not isolated"."""
    results: list[Result]
    needs_hash: bool = False
    """Whether another variant has the same label and qualifiers."""

    @property
    def agent(self) -> AgentRecord:
        return self.results[0].agent


def cluster_results(results: Iterable[Result], get_signature: Callable[[Result], Mapping[str, Any]]) -> list[Cluster]:
    """Group `results` so that no two in a group have different values for one key of their signatures.

    A key that only one has is no conflict: runs of one agent may load different libraries, and a later release may
    add an option.
    """
    clusters: list[Cluster] = []
    for result in results:
        signature = get_signature(result)
        cluster = next((other for other in clusters if find_conflict(signature, other.signature) is None), None)
        if cluster is None:
            clusters.append(cluster := Cluster())
        cluster.signature.update(signature)
        cluster.results.append(result)
    return clusters


def find_variants(results: Iterable[Result]) -> list[Variant]:
    """Group `results` by name, options and version. An agent without a version is identified by its inputs."""
    groups: dict[str, list[Result]] = defaultdict(list)
    for result in results:
        agent = result.agent
        identity = agent.version if agent.version is not None else [agent.options, result.inputs.agent.get("code")]
        groups[hash_json([agent.name, agent.overrides, identity, _list_qualifiers(result)])].append(result)
    return [
        Variant(f"{key}-{index}", group[0].agent.label, _list_qualifiers(group[0]), cluster.results)
        for key, group in groups.items()
        for index, cluster in enumerate(cluster_results(group, _get_agent_signature))
    ]


def disambiguate_labels(variants: Sequence[Variant]) -> None:
    """Extend equal labels with the class, version or options that differ, and set `needs_hash` if none does."""
    for describe in (_describe_class, _describe_version, flatten_agent_options):
        for group in _find_equal_labels(variants):
            descriptions = [describe(variant.agent) for variant in group]
            values = defaultdict(set)
            for description in descriptions:
                for name, value in description.items():
                    values[name].add(repr(value))
            for variant, description in zip(group, descriptions, strict=True):
                differences = {name: value for name, value in description.items() if len(values[name]) > 1}
                variant.label = format_label(variant.label, differences)
    for group in _find_equal_labels(variants):
        for variant in group:
            variant.needs_hash = True


def get_conditions(result: Result) -> dict[str, Any]:
    """Return the signature of `result`'s evaluation conditions: dataset hashes, MuJoCo major version and env code."""
    simulator = {"mujoco": result.versions["mujoco"].partition(".")[0]} if "mujoco" in result.versions else {}
    return {"datasets": tuple(result.dataset_sha256), **simulator, **result.inputs.env}


def find_configuration_conflict(results: Iterable[Result]) -> str | None:
    """Return a file or environment variable that `results` read with different values, as its key, or None."""
    values: dict[str, str] = {}
    for result in results:
        for key, value in result.inputs.without_seeds().agent.items():
            if key.startswith(("file:", "variable:")) and values.setdefault(key, value) != value:
                return key
    return None


def _list_qualifiers(result: Result) -> list[str]:
    conditions = {
        "not isolated": not result.settings.isolate,
        "tuning seeds": result.settings.seed >= FIRST_TUNING_SEED,
    }
    return [qualifier for qualifier, applies in conditions.items() if applies]


def _get_agent_signature(result: Result) -> Mapping[str, Any]:
    if result.agent.version is not None:
        return result.agent.options
    inputs = {key: value for key, value in result.inputs.without_seeds().agent.items() if value != VOLATILE}
    return {**inputs, "library:python": inputs.get("library:python", "").rpartition(".")[0]}


def _find_equal_labels(variants: Iterable[Variant]) -> list[list[Variant]]:
    groups = defaultdict(list)
    for variant in variants:
        groups[variant.label, *variant.qualifiers].append(variant)
    return [group for group in groups.values() if len(group) > 1]


def _describe_class(agent: AgentRecord) -> dict[str, Any]:
    return {"class": agent.class_path.rpartition(".")[2]}


def _describe_version(agent: AgentRecord) -> dict[str, Any]:
    return {"version": agent.version}


def flatten_agent_options(agent: AgentRecord) -> dict[str, Any]:
    """Return the options and overrides of `agent`. The keys of a nested option are joined by dots."""
    return _flatten_options({**agent.options, **agent.overrides})


def _flatten_options(options: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for name, value in options.items():
        if name == "__class__":
            flat[prefix.rstrip(".")] = str(value).rpartition(".")[2]
        elif isinstance(value, dict) and "sha256" not in value:
            flat |= _flatten_options(value, f"{prefix}{name}.")
        else:
            flat[prefix + name] = value
    return flat
