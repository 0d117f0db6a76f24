import pytest
import torch
from hypothesis import HealthCheck, settings

import hashbag as hb

settings.register_profile(
    "repeatable",
    derandomize=True,
    database=None,
    deadline=None,
    # The fixtures below only select a mode, which every example may share.
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("repeatable")


@pytest.fixture(params=["avx512", "avx2", "portable"])
def simd(request):
    """Runs the test once on each instruction set."""
    if request.param not in hb.simd_variants():
        pytest.skip(f"this CPU has no {request.param}")
    before = hb.simd()
    hb._engine.use_simd(request.param)
    yield request.param
    hb._engine.use_simd(before)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def graphs():
    """A torch.compile backend that is also the list of the graphs it was given."""

    class Graphs(list):
        def backend(self, graph, example_inputs):
            self.append(graph)
            return graph.forward

    torch.compiler.reset()
    yield Graphs()
    torch.compiler.reset()
