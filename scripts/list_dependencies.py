"""Prints what building and running the package needs, one requirement on each line.

    python scripts/list_dependencies.py quantize,torchvision

The argument names the extras. It reads only pyproject.toml, so it works without the source.
"""

import sys
import tomllib
from pathlib import Path

pyproject = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())
extras = pyproject["project"]["optional-dependencies"]
requirements = pyproject["build-system"]["requires"] + pyproject["project"]["dependencies"]
for name in sys.argv[1].replace(",", " ").split():
    if name not in extras:
        sys.exit(f"Error: There is no extra named {name}. Choose from: {', '.join(extras)}.")
    requirements += extras[name]
print(*requirements, sep="\n")
