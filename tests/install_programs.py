"""Install conda-forge packages without micromamba. Usage: install_programs.py PREFIX_DIRECTORY PACKAGE..."""

import asyncio
import sys
from pathlib import Path

import rattler


async def install_packages(prefix_directory, *package_specs):
    virtual_packages = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], package_specs, virtual_packages=virtual_packages)
    await rattler.install(records, Path(prefix_directory).absolute())


if __name__ == "__main__":
    asyncio.run(install_packages(*sys.argv[1:]))
