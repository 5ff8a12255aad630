"""The self-test inside the service's sandbox and a real container, on the emulated GPU."""

from tests.lab.guest import wait_for
from tests.selftest import gpu
from tests.system.owner import Owner

LIBRARIES = "/usr/lib/x86_64-linux-gnu"
SETTINGS = '[selftest]\nrequired = true\ndeadline = "10m"\nimage_memory = "256MiB"\n'
# What an image that was built for another CUDA does.
BROKEN_VLLM = """
import os
assert os.environ["MAX_JOBS"] == "1" and open("/proc/self/oom_score_adj").read() == "1000\\n"
raise ImportError("libcudart.so.12: cannot open shared object file")
"""


def test_a_new_driver_is_tested_before_the_next_start_and_then_the_workers_image(guest):
    owner = Owner(guest)
    assert owner.ask("status")["selftest"]["summary"] == "skipped: no NVIDIA driver is installed"
    assert not owner.journal("SPARK_EVENT=selftest")

    guest.write("/etc/spark-agent/agent.toml", SETTINGS)
    guest.write("/srv/site/torch.py", "")
    guest.write("/srv/site/vllm.py", BROKEN_VLLM)
    guest.run("systemctl set-environment FAKE_GPU_SMS=1 && systemctl restart spark-agent")
    guest.put(gpu.library(), f"{LIBRARIES}/libcuda.so.580.0.1")
    guest.run(f"ln -s libcuda.so.580.0.1 {LIBRARIES}/libcuda.so.1 && ldconfig")
    owner.write_worker("qwen", 'engine = "vllm"\nenv.PYTHONPATH = "/srv/site"', image="python")
    guest.run("spark-agent reload")

    wait_for(lambda: owner.journal("SPARK_EVENT=selftest", "PRIORITY=3"), "the failure", 900, interval_s=5)
    owner.until("qwen", "held", last_cause="host-fault", pid=None)
    checks = {check["name"]: check for check in owner.ask("status")["selftest"]["checks"]}
    assert checks["native"]["outcome"] == "pass"
    assert checks["image"]["outcome"] == "fail"
    assert checks["image"]["detail"].startswith("python: ImportError: libcudart.so.12")
    assert not guest.run("docker ps --all --quiet")
