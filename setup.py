"""Lists the packages, which pyproject.toml can find only by following the links in fedsim/."""

from setuptools import find_packages, setup

MAPPED = ["clients", "scenarios", "strategies"]

inside = find_packages(include=["fedsim", "fedsim.*"])
beside = find_packages(include=[*MAPPED, *(f"{name}.*" for name in MAPPED)])
setup(packages=sorted({*inside, *(f"fedsim.{name}" for name in beside)}))
