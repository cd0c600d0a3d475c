"""A pose graph so long that the rounding of its positions outweighs the noise in a slope."""

import pytest

import manifold_caution as mc
from benchmarks.pose_graph_files import MANIFOLDS, chain


def test_a_chain_of_a_hundred_thousand_poses_converges():
    graph = chain(10**5)
    result = mc.least_squares(graph.local_residuals, graph.odometry(), MANIFOLDS)
    assert result.success
    # The least sum of squares is χ², with three degrees of freedom for each loop closure.
    assert 2 * result.cost == pytest.approx(3 * 2 * 10**4, rel=0.02)
