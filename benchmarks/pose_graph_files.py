"""Pose graphs: read from .g2o files or made up, with the residuals of Rosen et al. (2019)."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor

import manifold_caution as mc

MANIFOLDS = (mc.Rotations(), mc.Euclidean())
OPTIMA = {
    "intel": 52.34823,
    "parking-garage": 1.262524,
    "sphere2500": 1687.006,
    "smallGrid3D": 1025.398,
}
"""The least sums of squares. Rosen et al. certify the first three, to four digits."""


@dataclass
class PoseGraph:
    """Edges i → j, each with a measured turn and shift, and the precisions κ and τ of those."""

    i: Tensor
    j: Tensor
    turns: Tensor
    shifts: Tensor
    kappa: Tensor
    tau: Tensor

    def __post_init__(self) -> None:
        self._weights = self.kappa.sqrt()[:, None, None], self.tau.sqrt()[:, None]

    def residuals(self, poses: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        rotations, positions = poses
        start = rotations[self.i]
        turned = rotations[self.j] - start @ self.turns
        moved = positions[self.j] - positions[self.i] - (start @ self.shifts[..., None])[..., 0]
        return self._weights[0] * turned, self._weights[1] * moved

    def local_residuals(self, poses: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        """The same errors, each in the frame of its edge's first pose. The cost is the same."""
        back = poses[0][self.i].mT
        turned, moved = self.residuals(poses)
        return back @ turned, (back @ moved[..., None])[..., 0]

    def sum_of_squares(self, poses: tuple[Tensor, Tensor]) -> Tensor:
        return sum(part.square().sum() for part in self.residuals(poses))

    def odometry(self) -> tuple[Tensor, Tensor]:
        """Chain the edges i → i + 1."""
        edges = {int(self.i[e]): int(e) for e in (self.j == self.i + 1).nonzero()[:, 0].flip(0)}
        turns, shifts = self.turns.numpy(), self.shifts.numpy()
        rotations, positions = [np.eye(shifts.shape[1])], [np.zeros(shifts.shape[1])]
        for pose in range(len(edges)):
            positions.append(positions[-1] + rotations[-1] @ shifts[edges[pose]])
            rotations.append(rotations[-1] @ turns[edges[pose]])
        return torch.tensor(np.array(rotations)), torch.tensor(np.array(positions))

    def with_false_closures(self, share: float, seed: int) -> "PoseGraph":
        """Add that share of the loop closures again, between random poses, with random readings."""
        rng, closures = np.random.default_rng(seed), (self.j != self.i + 1).nonzero()[:, 0].numpy()
        count, dimension = round(share * len(closures)), self.shifts.shape[1]
        like, poses = rng.choice(closures, count), int(self.j.max()) + 1
        i = rng.integers(poses, size=count)
        j = (i + rng.integers(2, poses - 1, size=count)) % poses
        turns = MANIFOLDS[0].projx(torch.tensor(rng.normal(size=(count, dimension, dimension))))
        shifts = self.shifts[closures].std() * torch.tensor(rng.normal(size=(count, dimension)))
        extra = torch.tensor(i), torch.tensor(j), turns, shifts, self.kappa[like], self.tau[like]
        own = self.i, self.j, self.turns, self.shifts, self.kappa, self.tau
        return PoseGraph(*map(torch.cat, zip(own, extra, strict=True)))


def planar_rotations(angles: np.ndarray) -> np.ndarray:
    return Rotation.from_rotvec(np.outer(angles, [0, 0, 1])).as_matrix()[:, :2, :2]


def read(path: Path) -> PoseGraph:
    lines = [line.split()[1:] for line in path.read_text().splitlines() if line.startswith("EDGE")]
    table = np.array(lines, float)
    dimension, freedoms = (2, 3) if table.shape[1] == 11 else (3, 6)
    rows, columns = np.triu_indices(freedoms)
    information = np.zeros((len(table), freedoms, freedoms))
    information[:, rows, columns] = information[:, columns, rows] = table[:, -len(rows) :]

    def precision(part: slice) -> np.ndarray:
        return dimension / np.linalg.inv(information[:, part, part]).trace(axis1=1, axis2=2)

    if dimension == 2:
        turns, kappa = planar_rotations(table[:, 4]), information[:, 2, 2]
    else:
        turns, kappa = Rotation.from_quat(table[:, 5:9]).as_matrix(), precision(slice(3, 6)) / 2
    i, j = table[:, :2].T.astype(int)
    fields = i, j, turns, table[:, 2 : 2 + dimension], kappa, precision(slice(dimension))
    return PoseGraph(*(torch.tensor(np.ascontiguousarray(field)) for field in fields))


def chain(poses: int, seed: int = 0, noise: float = 0.01) -> PoseGraph:
    """Return a random walk in the plane, on which every fifth pose also sees the tenth next."""
    rng = np.random.default_rng(seed)
    angles = np.cumsum(rng.normal(0, 0.3, poses))
    rotations = planar_rotations(angles)
    positions = np.cumsum(rotations[:, :, 0], 0)
    i = np.concatenate([np.arange(poses - 1), np.arange(0, poses - 10, 5)])
    j = i + np.where(np.arange(len(i)) < poses - 1, 1, 10)
    turns = planar_rotations(angles[j] - angles[i] + rng.normal(0, noise, len(i)))
    shifts = np.einsum("eab,ea->eb", rotations[i], positions[j] - positions[i])
    shifts += rng.normal(0, noise, shifts.shape)
    precision = np.full(len(i), noise**-2)
    return PoseGraph(*map(torch.tensor, (i, j, turns, shifts, precision / 2, precision)))


def distance(positions: torch.Tensor, reference: torch.Tensor) -> float:
    """Return the distance after the best rigid motion, as a share of the reference's spread."""
    a, b = positions - positions.mean(0), reference - reference.mean(0)
    return float((a @ mc.Rotations().projx(a.T @ b) - b).norm() / b.norm())
