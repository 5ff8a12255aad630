#!/bin/sh
# engine.sh PORT [COMMAND...]: a server that is quick to start under emulation.
# COMMAND runs beside it. SIGUSR2 makes it exit with code 0, as vLLM does when its core dies.
trap 'echo "engine: leaving"; exit 0' TERM USR2
port=$1
shift
echo "engine: loading${TOKEN:+ with $TOKEN}"
"$@" &
until [ -z "$LOADS_UNTIL" ] || [ -e "$LOADS_UNTIL" ]; do sleep 0.5; done
busybox httpd -f -p "$port" -h /etc &
while :; do
    sleep 3600 &
    wait $!
done
