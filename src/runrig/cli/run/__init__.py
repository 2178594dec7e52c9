"""`runrig run --local -- CMD`"""

from runrig.cli.loading import loading
from runrig.cli.run.options import job_from


def main(arguments: list[str]) -> int:
    job = job_from(arguments)
    with loading():
        from runrig.cli.run import throwaway  # Both servers: too slow for --help or a mistake.

    return throwaway.run(job)
