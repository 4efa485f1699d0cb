"""Run benchmark suites and print one table for each."""

import argparse
import importlib
import pkgutil
import platform

import bench
from bench.table import HEADER
from gpukde.backends import cuda_problem, get_backend
from gpukde.backends.host.threads import thread_count


def suites():
    names = [module.name for module in pkgutil.iter_modules(bench.__path__) if not module.name.startswith("_")]
    return [name for name in names if hasattr(importlib.import_module(f"bench.{name}"), "rows")]


def main():
    parser = argparse.ArgumentParser(prog="python -m bench", description=bench.__doc__)
    parser.add_argument("suites", nargs="*")
    parser.add_argument("--backend", choices=["cuda", "numpy"], help="run one backend only")
    arguments = parser.parse_args()
    for backend in [arguments.backend] if arguments.backend else ["numpy"] if cuda_problem() else ["cuda", "numpy"]:
        machine = f"{thread_count()} {platform.machine()} cores"
        if backend == "cuda":
            runtime = get_backend("cuda").xp.cuda.runtime
            machine = runtime.getDeviceProperties(runtime.getDevice())["name"].decode()
        for name in arguments.suites or suites():
            print(f"\n## {name}, on {machine}\n\n{HEADER}", flush=True)
            for row in importlib.import_module(f"bench.{name}").rows(backend):
                print(row, flush=True)


if __name__ == "__main__":
    main()
