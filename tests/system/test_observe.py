"""Alerts, metrics and `top` of the installed agent, in its sandbox and through a power cut."""

import json

from tests.lab.guest import wait_for
from tests.system.owner import Owner

RECEIVER = """
from http.server import BaseHTTPRequestHandler, HTTPServer

class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        with open("/root/messages", "ab") as file:
            file.write(self.rfile.read(int(self.headers["Content-Length"])) + b"\\n")
        self.send_response(200)
        self.end_headers()

HTTPServer(("127.0.0.1", 8099), Handler).serve_forever()
"""


def test_alerts_that_waited_at_a_power_cut_arrive_with_the_news_of_it(guest):
    owner = Owner(guest)
    guest.write("/root/receiver.py", RECEIVER)
    guest.write("/etc/spark-agent/agent.toml", 'alerts.group_wait = "1h"\n')
    guest.write("/etc/spark-agent/alerts.env", "phone=json://127.0.0.1:8099/t0ken?rto=300\n", 0o600)
    guest.write("/etc/spark-agent/workers/failing.toml", 'command = "false"\nrestart.hold_after = 1\n')
    owner.run("spark-agent reload")
    owner.until("failing", "held")
    guest.write("/etc/spark-agent/agent.toml", 'alerts.group_wait = "1s"\nalerts.gap = "1s"\n')
    owner.run("sync")

    guest.cut_power()
    guest.boot()
    owner.run("touch /root/messages && systemd-run python3 /root/receiver.py")

    def told():
        return "\n".join(json.loads(line)["message"] for line in owner.run("cat /root/messages").splitlines())

    wait_for(lambda: "without a shutdown" in told(), "the alerts", 600, interval_s=3)
    assert told().count("incident 1)") == told().count("failing is held") == 1
    page = owner.run("curl -sf 127.0.0.1:9477/metrics")
    assert 'spark_agent_incidents_total{cause="host-fault",worker=""} 1.0' in page
    assert owner.ask("status")["metrics"] == {"url": "http://127.0.0.1:9477/metrics"}
    assert "failing" in owner.run("runuser -u nobody -- spark-agent top --once")
    assert "t0ken" not in owner.run("journalctl -o export | cat -v")
