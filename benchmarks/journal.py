"""A long benchmark appends each result to a file as it comes, and so resumes."""

import json
from pathlib import Path

from joblib import Parallel


def records(path: str) -> list[dict]:
    Path(path).touch()
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def run(path: str, jobs: dict, workers: int = -1) -> None:
    """Run the delayed jobs whose keys, a row and a seed, are not in the file."""
    done = {(record["row"], record["seed"]) for record in records(path)}
    missing = (job for key, job in jobs.items() if key not in done)
    for record in Parallel(workers, return_as="generator_unordered", batch_size=1)(missing):
        with Path(path).open("a") as file:
            print(json.dumps(record, default=float), file=file)
