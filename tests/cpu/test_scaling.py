"""What cannot be timed on a small machine is counted: the jobs of a plan, as they are cut for many threads."""

import functools

import pytest

from benchmarks import scaling

one_layer = functools.lru_cache(maxsize=1)(scaling.one_layer)


@pytest.mark.parametrize("step", ["decode", "decode, 16 users", pytest.param("prefill", marks=pytest.mark.full)])
@pytest.mark.parametrize("name", ["8B", pytest.param("256 experts", marks=pytest.mark.full)])
def test_every_stage_has_enough_even_tasks(name, step):
    run = scaling.step_of(one_layer(name), *scaling.STEPS[step])
    for threads in (16, 64):
        jobs = scaling.jobs_of(run, threads)
        total = sum(job.estimate for job in jobs)
        assert sum(job.estimate for job in jobs if job.threads == 1) < total / 100
        # A task has 64 outputs, so a decode step through a layer with 2,048 of them can occupy only 32 threads.
        least_gain = 32 if threads == 64 else threads * 0.8
        assert not [job for job in jobs if job.estimate > total / 20 and job.longest_share > 1 / least_gain]
