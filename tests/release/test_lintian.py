import shutil
import subprocess

import pytest

from tests.lab import prepared


@pytest.mark.timeout(1200)
def test_lintian_finds_no_error_in_the_package_for_dgx_os():
    assert shutil.which("lintian"), "sudo apt install lintian"
    command = ["lintian", "--allow-root", "--fail-on", "error", prepared.build("arm64", "3.12")]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    print(done.stdout)
    assert done.returncode == 0, done.stderr
