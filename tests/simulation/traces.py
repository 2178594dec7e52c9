"""Small traces, written for a test."""


def swf_line(submit, run, cpus, user=1, **columns):
    """Other columns are given by number, as in `c8=4`."""
    values = {1: 1, 2: submit, 4: run, 5: cpus, 11: 1, 12: user}
    values |= {int(name[1:]): value for name, value in columns.items()}
    return " ".join(str(values.get(number, -1)) for number in range(1, 19))


def swf(*jobs):
    """From (submit time, run time, processors, user) each."""
    return "".join(swf_line(*job) + "\n" for job in jobs)
