"""Print pip constraints that hold each dependency to the oldest release that we allow."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]
extras = [each for extra in project["optional-dependencies"].values() for each in extra]
for requirement in project["dependencies"] + extras:
    if found := re.match(r"([\w-]+)>=([\d.]+)", requirement):
        print(f"{found[1]}=={found[2]}")
