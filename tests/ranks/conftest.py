"""A test that takes `job` runs in the rank processes: on all until `job.serve`, then on the trainers."""

import pytest

from tests.ranks.job import assert_agrees_with_one_process, play
from tests.ranks.pool import Pool


class Worlds:
    """One pool for each world size, started when first needed and again after a failure."""

    def __init__(self, folders):
        self._folders, self._pools = folders, {}

    def run(self, function, job, **arguments):
        """Each trainer's shared notes, own notes and result."""
        if job.ranks not in self._pools or self._pools[job.ranks].closed:
            self._pools[job.ranks] = Pool(job.ranks, self._folders.mktemp("ranks"))
        return self._pools[job.ranks].run(play, function, job, arguments)[: job.trainers]

    def close(self):
        for pool in self._pools.values():
            pool.close()


@pytest.fixture(scope="package", autouse=True)
def worlds(tmp_path_factory):
    worlds = Worlds(tmp_path_factory)
    yield worlds
    worlds.close()


@pytest.fixture(autouse=True)
def one_thread(set_threads):
    set_threads(1)


def pytest_pyfunc_call(pyfuncitem):
    arguments = dict(pyfuncitem.callspec.params) if hasattr(pyfuncitem, "callspec") else {}
    if "job" not in arguments:
        return None
    job = arguments.pop("job")
    outcomes = pyfuncitem.funcargs["worlds"].run(pyfuncitem.obj, job, **arguments)
    shared_notes, own_notes, _ = outcomes[0]
    if shared_notes or own_notes:
        assert_agrees_with_one_process(outcomes, pyfuncitem.obj, job, arguments)
    return True
