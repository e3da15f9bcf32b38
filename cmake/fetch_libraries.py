"""Puts the small C++ libraries of environment.yml into a folder, from conda-forge, on a machine that has no conda."""

from __future__ import annotations

import asyncio
import importlib
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

LIBRARIES = ("cli11", "fmt", "gtest", "libhwy", "libzlib", "nlohmann_json", "rapidcheck", "rapidjson", "zlib")


def pinned_versions() -> list[str]:
    environment = (Path(__file__).resolve().parents[1] / "environment.yml").read_text()
    return [pin for pin, name in re.findall(r"- ((\w+)=\S+)", environment) if name in LIBRARIES]


async def fetch(pins: list[str], prefix: str) -> None:
    rattler = importlib.import_module("rattler")
    records = await rattler.solve(["conda-forge"], pins, virtual_packages=rattler.VirtualPackage.detect())
    # Their only other needs are the C and C++ runtimes, and the machine's own are new enough.
    wanted = [record for record in records if record.name.normalized in LIBRARIES]
    await rattler.install(wanted, prefix, show_progress=False)


def main(folder: Path) -> int:
    pins = pinned_versions()
    stamp = folder / ".fetched"
    if stamp.exists() and stamp.read_text().split() == pins:
        return 0
    print("Fetching from conda-forge:", *pins, flush=True)
    with tempfile.TemporaryDirectory() as prefix:
        try:
            asyncio.run(fetch(pins, prefix))
        except Exception as error:
            print(f"error: the libraries could not be fetched: {error}", file=sys.stderr, flush=True)
            return 1
        # Without conda's own records, since the folder may be a virtual environment.
        for part in ("include", "lib", "share"):
            shutil.copytree(Path(prefix, part), folder / part, dirs_exist_ok=True)
    stamp.write_text("\n".join(pins))
    return 0


if __name__ == "__main__":
    # rattler's threads can crash an interpreter that is shutting down.
    os._exit(main(Path(sys.argv[1])))
