"""``python -m renomlike.compat script.py [arguments]``."""

import argparse
import runpy
import sys
from pathlib import Path

from . import install


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m renomlike.compat", description="Run a ReNom program on renomlike."
    )
    parser.add_argument("-m", action="store_true", help="the program is a module, as for python -m")
    parser.add_argument("program", help="the script to run")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to the program")
    options = parser.parse_args()
    if not (options.m or Path(options.program).exists()):
        parser.error(f"there is no file {options.program!r}; for a module, put -m before its name")
    install()
    sys.argv = sys.argv[sys.argv.index(options.program, 1) :]  # argparse would drop a "--".
    if options.m:
        runpy.run_module(options.program, run_name="__main__", alter_sys=True)
    else:
        sys.path.insert(0, str(Path(options.program).resolve().parent))
        runpy.run_path(options.program, run_name="__main__")


if __name__ == "__main__":
    main()
