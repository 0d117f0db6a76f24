"""Sharded tables in files, behind each rank's cache, learn what one process does."""

import tempfile

import hashbag as hb
from tests.ranks import workload
from tests.ranks.job import Job, on


@on(Job(2), Job(3, prefetch=True, exchange="pooled"), Job(3, 1, prefetch=True, remote=("item",)))
def test_shards_in_files_train_through_a_small_cache(job):
    with tempfile.TemporaryDirectory() as folder:
        places = {s.name: {"placement": f"file:{folder}"} | job.placement(s.name) for s in workload.SPECS}
        configs = [workload.config(spec, **places[spec.name]) for spec in workload.SPECS]
        tables = hb.EmbeddingBagCollection(
            configs, seed=workload.SEED, cache_bytes=None if job.rank is None else 4000
        )
        model, optimizers = job.start(workload.Model(tables))
        job.train(model, optimizers, job.batches(12))
        job.note_state(model, optimizers)
        assert job.rank is None or 0 < hb.stats(model)["cache_hit_rate"] < 1
