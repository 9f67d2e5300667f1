import importlib
import pkgutil
from pathlib import Path

for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
    if module.name not in ("__main__", "timing"):
        importlib.import_module(f".{module.name}", __package__).main()
