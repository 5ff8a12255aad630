#!/bin/sh
# What an owner does with the package, in the arm64 guest. The first command that fails ends it.
set -eux
trap 'journalctl -u "spark-*" -n 60 -o short-monotonic --no-pager' EXIT
python=/usr/lib/spark-agent/bin/python
field() { "$python" -c "import json, sys; print(json.load(sys.stdin)$1)"; }

dpkg --install /spark-agent.deb
systemctl is-active spark-agent
systemctl is-active spark-agent-guard
[ "$(cat /proc/sys/vm/compaction_proactiveness)" = 0 ]
[ "$("$python" -c 'import platform, sys; print(platform.machine(), *sys.version_info[:2])')" = 'aarch64 3 12' ]
# Every compiled library loads, also those that the steps below do not reach.
"$python" -c 'import aiohttp._http_parser, charset_normalizer.md, psutil, pydantic_core, yaml._yaml, apprise, pyroute2'
/usr/lib/spark-agent/bin/py-spy --version

printf '%s\n' 'command = "busybox httpd -f -p 8000"' 'port = 8000' >/etc/spark-agent/workers/web.toml
first=$(spark-agent start web --json | field '["pid"]')
kill -KILL "$first"
until spark-agent incidents | grep engine-death; do sleep 1; done
second=$(spark-agent wait web --json | field '["pid"]')
[ "$second" != "$first" ]
systemctl restart spark-agent-guard spark-agent
[ "$(spark-agent wait web --json | field '["pid"]')" = "$second" ]
spark-agent drill
spark-agent status
[ "$(spark-agent selftest --json | field '["outcome"]')" = skipped ]
spark-agent doctor --json | field '["checks"][0]["name"]'
journalctl -u 'spark-agent*' -o cat | tee /journal
if grep -e Traceback -e 'internal error' /journal; then exit 1; fi

spark-agent stop web
dpkg --purge spark-agent
[ "$(cat /proc/sys/vm/compaction_proactiveness)" = 20 ]
[ -z "$(find /etc /usr /var /run -xdev -name '*spark-agent*')" ]
set +x
trap - EXIT
echo 'every step has passed'
