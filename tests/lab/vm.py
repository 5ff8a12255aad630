"""Start, reach and stop lab guests.

vm start NAME [--mem MIB] [--swap MIB] [--cpus N]   boot on a new disk
         [--link WIRE:1|WIRE:2]                     second NIC, 192.0.2.1 or .2
vm start NAME --keep                                boot on the disk that NAME left behind
vm start NAME --from SAVED                          resume a copy of a saved guest
vm start NAME --from installed                      the same, with the working tree's package installed
vm sync NAME                                        bring its agent up to the working tree, and restart it
vm run NAME [COMMAND...]                            ssh as root; no command gives a shell
vm put NAME LOCAL GUEST_PATH
vm get NAME GUEST_PATH LOCAL
vm save NAME                                        stop, keeping memory and disk for --from
vm stop NAME                                        clean shutdown
vm cut NAME                                         power cut: the guest's page cache is lost
vm rm NAME                                          power cut, and delete the guest's files
vm list
"""

import argparse
import subprocess
import sys

from tests.lab import prepared
from tests.lab.guest import TARGET, Guest, LabError

_PLAIN_VERBS = {
    "save": Guest.save,
    "stop": Guest.shut_down,
    "cut": Guest.cut_power,
    "rm": Guest.remove,
    "sync": prepared.sync,
}


def _start(guest, arguments):
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--mem", type=int, default=4096)
    parser.add_argument("--swap", type=int)
    parser.add_argument("--cpus", type=int, default=2)
    parser.add_argument("--link")
    origin = parser.add_mutually_exclusive_group()
    origin.add_argument("--keep", action="store_true")
    origin.add_argument("--from", dest="saved")
    options = parser.parse_args(arguments)
    if options.keep:
        guest.boot()
    elif options.saved:
        guest.resume(prepared.by_name(options.saved))
    else:
        guest.create(options.mem, options.swap, options.cpus, options.link)


def main(arguments):
    match arguments:
        case ["list"]:
            for guest in Guest.all():
                print(f"{guest.name:32}", "running" if guest.pid else "saved" if guest.is_saved else "off")
        case ["start", name, *rest]:
            _start(Guest(name), rest)
        case ["run", name, *command]:
            sys.exit(subprocess.call(["ssh", *Guest(name).ssh_options(), TARGET, *command]))
        case ["put", name, local, path]:
            Guest(name).put(local, path)
        case ["get", name, path, local]:
            Guest(name).get(path, local)
        case [verb, name] if verb in _PLAIN_VERBS:
            _PLAIN_VERBS[verb](Guest(name))
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except LabError as error:
        sys.exit(f"vm: {error}")
