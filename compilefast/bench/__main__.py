import io
import sys

from compilefast.bench.cli import main

if __name__ == "__main__":
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")  # reports are UTF-8 under any locale
    sys.exit(main(sys.argv[1:]))
