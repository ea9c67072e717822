"""Deployment across machines. Calling `fedsim.deploy(federation, scenario)` runs one.

The call is that of `fedsim.workflows.deployment.deploy`, which gives its arguments.
"""

import pkgutil
import sys
from types import ModuleType
from typing import Any


class _Package(ModuleType):
    """The package and the function have one name."""

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return pkgutil.resolve_name("fedsim.workflows.deployment:deploy")(*arguments, **options)


sys.modules[__name__].__class__ = _Package
