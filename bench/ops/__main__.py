import importlib
import pkgutil

from . import __path__

for module in pkgutil.iter_modules(__path__):
    if module.name not in ("__main__", "timing"):
        importlib.import_module(f"{__package__}.{module.name}").main()
