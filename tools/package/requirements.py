"""Pin everything that specdec-export needs on Linux to the version that is installed here, and so has been tried."""

from collections.abc import Collection, Mapping
from importlib.metadata import Distribution, distributions
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from specdec.tools.package.own_wheel import installed_project


class Pins(NamedTuple):
    exact: dict[str, str]  # versions, by name
    ranges: set[str]  # whole requirements, of those that are not installed in a version that would do

    def lines(self) -> list[str]:
        return sorted([*(f"{name}=={version}" for name, version in self.exact.items()), *self.ranges])


def pin(extras: Collection[str], fixed: Mapping[str, str], machine: str) -> Pins:
    """The versions in `fixed` stand, whatever is installed."""
    pins = Pins(dict(fixed), set())
    waiting = _needs(installed_project(), extras, machine)
    seen = set()
    while waiting:
        wanted = waiting.pop()
        name = canonicalize_name(wanted.name)
        if wanted in seen:
            continue
        seen.add(wanted)
        found = next(iter(distributions(name=name)), None)
        needs = _needs(found, wanted.extras, machine) if found else []
        if found and _will_do(found, wanted, fixed) and all(_allows(need, fixed) for need in needs):
            pins.exact[name] = Version(found.version).public
            waiting += needs
        elif name not in fixed:
            pins.ranges.add(str(wanted).partition(";")[0])  # without its marker, which has been applied
    return pins


def _needs(distribution: Distribution, extras: Collection[str], machine: str) -> list[Requirement]:
    linux = {"os_name": "posix", "sys_platform": "linux", "platform_system": "Linux", "platform_machine": machine}
    return [
        need
        for need in map(Requirement, distribution.requires or ())
        if need.marker is None or any(need.marker.evaluate(linux | {"extra": extra}) for extra in ("", *extras))
    ]


def _will_do(found: Distribution, wanted: Requirement, fixed: Mapping[str, str]) -> bool:
    name = canonicalize_name(wanted.name)
    allowed = SpecifierSet(f"=={fixed[name]}") if name in fixed else wanted.specifier
    return allowed.contains(found.version, prereleases=True)


def _allows(need: Requirement, fixed: Mapping[str, str]) -> bool:
    name = canonicalize_name(need.name)
    return name not in fixed or need.specifier.contains(fixed[name])
