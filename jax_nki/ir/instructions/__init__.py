"""The instruction set. Importing this package registers every module of it in `spec.SPECS`."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
