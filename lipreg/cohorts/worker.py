"""What a worker does with one pair. It writes to scratch alone; the driver publishes."""

from pathlib import Path
from tempfile import mkdtemp

from distributed import get_worker

from lipreg.cohorts.fingerprints import digest, stamp
from lipreg.cohorts.settings import Job
from lipreg.cohorts.store import SUMMARY, Outcome
from lipreg.cohorts.table import Pair
from lipreg.errors import InputError, LipregError, RegistrationError


def register_pair(pair: Pair, earlier: list[Outcome], *, job: Job, scratch: Path) -> Outcome:
    """A new outcome, or the one among `earlier` that came from the same content and settings."""
    try:
        return _register(pair, earlier, job, scratch)
    except Exception as error:  # one bad pair stops nothing else
        return Outcome.of_error(
            str(error) if isinstance(error, LipregError | OSError) else repr(error)
        )


def _register(pair: Pair, earlier: list[Outcome], job: Job, scratch: Path) -> Outcome:
    if not scratch.is_dir():
        raise InputError(f"a worker cannot see {scratch.parent}: it must be on a shared disk")
    for column in ("fixed", "moving"):
        if column not in pair.inputs:
            raise InputError(f"the table names no {column} image")
    # Taken before the images are read, so that a change during the fit shows in the next run.
    origin = {"stamp": stamp(pair, job.options), "digest": digest(pair, job.options)}
    for outcome in earlier:
        if outcome.record["digest"] == origin["digest"]:
            return outcome._replace(record=outcome.record | origin)

    from lipreg.outputs import write_outputs
    from lipreg.pair import register

    device = f"cuda:{get_worker().name % job.gpus}" if job.gpus else job.device
    try:
        result = register(**pair.inputs, **job.options, device=device)
    except RegistrationError as error:
        if error.result is None:
            raise
        return Outcome(error.result.summary, {**origin, "dense": True, "files": {}}, None)
    stage = Path(mkdtemp(dir=scratch))
    write_outputs(result, stage, dense=job.dense)
    files = {file.name: file.stat().st_size for file in stage.iterdir() if file.name != SUMMARY}
    return Outcome(result.summary, {**origin, "dense": job.dense, "files": files}, stage)
