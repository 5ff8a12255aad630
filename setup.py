"""Compiles the self-test's kernels into the wheel. All else is in pyproject.toml."""

import subprocess
import sys
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithKernels(build_py):
    def run(self) -> None:
        if not self.editable_mode:  # a checkout has `make kernels`
            compile_them = [sys.executable, "-m", "spark_agent.selftest.build"]
            subprocess.run(compile_them, cwd=Path(__file__).parent, check=True)
        super().run()


setup(cmdclass={"build_py": BuildWithKernels})
