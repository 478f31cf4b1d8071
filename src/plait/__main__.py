"""Run a Python program with plait in place of torch.func and functorch.

usage: python -m plait script.py [args]
       python -m plait -m module [args]
"""

import os
import runpy
import sys

from plait import compat


def main(arguments: list[str]) -> None:
    match arguments:
        case ["-h" | "--help", *_]:
            print(__doc__, end="")
        case ["-m", module, *_]:
            compat.install()
            sys.argv = arguments[1:]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case [script, *_] if os.path.exists(script):
            compat.install()
            sys.argv = arguments
            # `python script.py` puts the script's folder first on the path, not the current one.
            if not sys.flags.safe_path:
                sys.path[0] = os.path.dirname(os.path.realpath(script))
            runpy.run_path(script, run_name="__main__")
        case _:
            problem = f"cannot find the script {arguments[0]!r}" if arguments else "nothing to run"
            print(f"plait: {problem}.\n\n{__doc__}", end="", file=sys.stderr)
            sys.exit(2)


if __name__ == "__main__":
    main(sys.argv[1:])
