"""The program that reads output in a user's own files, as that user, whose id is its argument.

Each line of its input is an `ExternalOutput`. It answers in slices of frames, each after a `HEAD`.
"""

import json
import os
import pwd
import struct
import sys

from runrig._internal.agent.host.users import Account, become
from runrig._internal.jobs.output import frames, sources

HEAD = struct.Struct("!I?")  # The slice's size, and whether it is the last.


def main() -> None:
    if (uid := int(sys.argv[1])) != os.geteuid():
        try:
            entry = pwd.getpwuid(uid)
        except KeyError:
            sys.exit(f"There is no user {uid} to read files as")
        become(Account(uid, entry.pw_gid, os.getgrouplist(entry.pw_name, entry.pw_gid)))
    with open(1, "wb") as answers:
        for line in sys.stdin.buffer:
            source, is_last = (
                sources.read_external(sources.ExternalOutput(*json.loads(line))),
                False,
            )
            while not is_last:
                data, is_last = frames.next_slice(source)
                answers.write(HEAD.pack(len(data), is_last) + data)
                answers.flush()


if __name__ == "__main__":
    main()
