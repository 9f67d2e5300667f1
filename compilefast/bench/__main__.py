import io
import sys
import traceback

from compilefast.bench.cli import main
from compilefast.bench.errors import EXIT_BUG

if __name__ == "__main__":
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")  # reports are UTF-8 under any locale
    try:
        sys.exit(main(sys.argv[1:]))
    except Exception:  # Python's own status for this is 1, which would read as a regression
        traceback.print_exc()
        sys.exit(EXIT_BUG)
