"""Sparse libraries on the pose graphs' normal equations: the time to factorize new values.

SuperLU and cholespy order the matrix again each time, since they offer no other way. It needs
`pip install cholespy cvxopt`.
"""

from pathlib import Path

import cholespy
import cvxopt.cholmod
import qdldl
import scipy.sparse
import scipy.sparse.linalg
import torch
from threadpoolctl import threadpool_limits

from manifold_caution.problems.squares.objective import SumOfSquares
from manifold_caution.problems.variables import Variables

from .common import parser, race, table
from .pose_graph_files import MANIFOLDS, read
from .pose_graphs import LARGE


@torch.no_grad()
def seconds(path: Path) -> dict[str, float]:
    graph = read(path)
    variables = Variables(graph.odometry(), MANIFOLDS, batch=False)
    objective = SumOfSquares(graph.residuals, variables, (), None, ("linear", 1, 0), None)
    jacobian = objective.linearize(objective.start).matrix
    n = jacobian.shape[1]
    normal = (jacobian.T @ jacobian + 1e-6 * scipy.sparse.eye_array(n)).tocsc()
    normal.sort_indices()
    upper, lower = scipy.sparse.triu(normal, format="csc"), scipy.sparse.tril(normal)
    theirs = cvxopt.spmatrix(lower.data, lower.row.astype(int), lower.col.astype(int))
    ordered, analysed = qdldl.Solver(upper, upper=True), cvxopt.cholmod.symbolic(theirs)
    arrays = normal.indptr.astype("i4"), normal.indices.astype("i4"), normal.data
    runners = {
        "QDLDL": lambda: ordered.update(upper, upper=True),
        "SciPy's SuperLU": lambda: scipy.sparse.linalg.splu(
            normal, "MMD_AT_PLUS_A", 0, options={"SymmetricMode": True}
        ),
        "cholespy": lambda: cholespy.CholeskySolverD(n, *arrays, cholespy.MatrixType.CSC),
        "CVXOPT's CHOLMOD": lambda: cvxopt.cholmod.numeric(theirs, analysed),
    }
    return race(runners, rounds=5)


def main() -> None:
    data = parser(__doc__, data=True).parse_args().data
    threadpool_limits(1)
    found = [seconds(data / "pose_graphs" / f"{name}.g2o") for name in LARGE]
    table(["ms", *LARGE], ([name, *(f"{1e3 * f[name]:.1f}" for f in found)] for name in found[0]))


if __name__ == "__main__":
    main()
