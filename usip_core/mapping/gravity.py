"""The direction of gravity at each keyframe, from walls, floors and the accelerometer.

A measurement is a 3x3 information matrix A in the keyframe's frame: the unit vector `up` costs
`up @ A @ up`. A wall constrains one tilt, and a floor or the accelerometer both.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.constants import g as STANDARD_GRAVITY
from scipy.sparse.linalg import spsolve
from scipy.spatial.transform import Rotation

from usip_core.arrays import NANOSECONDS_PER_SECOND, Floats, Indices, Mask
from usip_core.mapping.config import GRAVITY
from usip_core.mapping.planes import Planes
from usip_core.odometry.imu import ImuBuffer
from usip_core.odometry.result import Odometry

_STEP_COUNT = 64  # of the integration between two scans
# The robust losses start wide, since a level frame follows the ground's slope.
_ANNEALING_SIGMAS = np.radians([8, 4, 2, 1, 0.5, 0.2, 0, 0])
_NORM_INFORMATION = 1e8  # keeps each up vector at unit length


class ForceIntegral(NamedTuple):
    """`velocity = g * duration * up + bias_gains @ bias`, for the accelerometer's bias."""

    duration: float = 0.0  # s
    velocity: Floats = np.zeros(3)  # m/s; the integrated specific force, less the velocity change
    bias_gains: Floats = np.zeros((3, 3))  # s; the integrated attitude

    def add_integral(self, other: "ForceIntegral") -> "ForceIntegral":
        """Return the integral over both time spans."""
        return ForceIntegral(
            self.duration + other.duration,
            self.velocity + other.velocity,
            self.bias_gains + other.bias_gains,
        )


class GravityNode(NamedTuple):
    rotation: Floats  # 3x3 from the keyframe's frame to its segment's odometry frame
    drift_variance: float  # rad², of the tilt since the previous node; infinite for a first one
    planes: Planes  # in the keyframe's frame
    force: ForceIntegral  # in the odometry frame, until the next node


def integrate_force(imu: ImuBuffer, first: Odometry, second: Odometry) -> ForceIntegral:
    """Return the integral between two sweeps in odom's axes, which is empty without samples."""
    ends = first, second
    start, end = (
        e.corrected_stamp + round(e.sweep.center_time * NANOSECONDS_PER_SECOND) for e in ends
    )
    duration = (end - start) / NANOSECONDS_PER_SECOND
    if duration <= 0 or not all(e.has_velocity and e.state != "lost" for e in ends):
        return ForceIntegral()
    if not (span := imu.get_span(start, 0, duration)):
        return ForceIntegral()
    fractions = (np.arange(_STEP_COUNT) + 0.5) / _STEP_COUNT
    forces = [np.interp(fractions * duration, span[0], column) for column in span[1].T[3:]]
    before, after = (e.sweep_pose[:3, :3] for e in ends)
    increment = Rotation.from_matrix(before.T @ after).as_rotvec()
    rotations = before @ Rotation.from_rotvec(np.outer(fractions, increment)).as_matrix()
    lever_arm = imu.position - first.sweep.scan_from_sweep[:3, 3]
    initial, final = (
        e.sweep_pose[:3, :3] @ (e.sweep_twist[3:] + np.cross(e.sweep_twist[:3], lever_arm))
        for e in ends
    )
    velocity = np.einsum("nij,jn->i", rotations, forces) * duration / _STEP_COUNT - final + initial
    return ForceIntegral(duration, velocity, rotations.mean(axis=0) * duration)


def measure_gravity(nodes: Sequence[GravityNode]) -> tuple[Floats, Floats]:
    """Return the (F, 3, 3) information matrices, and the (F, 3) smoothed up vectors in odom.

    Smoothing along the odometry tells walls from leaning surfaces, and gives the IMU's bias.
    """
    rotations = np.array([node.rotation for node in nodes])
    durations, velocities, gains = map(np.array, zip(*(n.force for n in nodes), strict=True))
    node_indices = np.repeat(np.arange(len(nodes)), [len(node.planes.normals) for node in nodes])
    planes = Planes(*map(np.concatenate, zip(*(node.planes for node in nodes), strict=True)))
    planes = planes._replace(
        normals=np.einsum("pij,pj->pi", rotations[node_indices], planes.normals),
        covariances=rotations[node_indices]
        @ planes.covariances
        @ rotations[node_indices].transpose(0, 2, 1),
    )
    drift_variances = np.array([node.drift_variance for node in nodes])
    segments = np.cumsum(np.isinf(drift_variances))
    has_imu = np.bincount(segments, durations)[segments] > 0
    hessian, gradient = _build_inertial_system(durations, velocities, gains)
    hessian += _build_random_walk(drift_variances[1:], 0)
    # The level frames decide only where nothing else does.
    levels = _make_direction_information(rotations[:, :, 2], GRAVITY.level_sigma**-2)
    levels /= np.bincount(segments)[segments, None, None]

    def solve_system(information: Floats, ups: Floats) -> tuple[Floats, Floats]:
        blocks, targets = np.zeros((len(nodes), 6, 6)), np.zeros((len(nodes), 6))
        # Shrinking the vectors would lower every cost, so only the tangent plane counts.
        blocks[:, :3, :3] = information + _NORM_INFORMATION * ups[:, :, None] * ups[:, None]
        targets[:, :3] = _NORM_INFORMATION * ups
        system = hessian + _make_block_diagonal(blocks)
        solution = spsolve(system.tocsc(), gradient + targets.ravel()).reshape(-1, 6)
        return _normalize_rows(solution[:, :3]), solution[:, 3:]

    sums = np.column_stack([np.bincount(segments, column)[segments] for column in velocities.T])
    ups = np.where(has_imu[:, None], _normalize_rows(sums), rotations[:, :, 2])
    inertial_ups, inertial_biases = solve_system(levels, ups)
    ups = np.where(has_imu[:, None], inertial_ups, ups)
    # With an IMU, only a plane that is vertical up to its possible bias can be a wall.
    max_sigmas = np.where(has_imu, GRAVITY.bias_sigma / STANDARD_GRAVITY, np.inf)[node_indices]
    for sigma in _ANNEALING_SIGMAS:
        sigmas = max_sigmas.clip(max=sigma)
        information = _weigh_planes(planes, node_indices, ups, sigmas, ~has_imu)
        ups, _ = solve_system(levels + information, ups)
    # Many keyframes see the same plane, and its error must count only once.
    information = levels + information / min(len(nodes), GRAVITY.view_count)
    ups, biases = solve_system(information, ups)
    # The planes may all lean, as vehicles on a slope do.
    corrections = np.linalg.norm(ups - inertial_ups, axis=1)
    if corrections @ durations > GRAVITY.max_imu_correction * durations.sum():
        information, ups, biases = levels, inertial_ups, inertial_biases
    measured = _normalize_rows(velocities - np.einsum("fij,fj->fi", gains, biases))
    weights = durations * (STANDARD_GRAVITY / GRAVITY.force_noise) ** 2
    information += _make_direction_information(measured, weights[:, None, None])
    return rotations.transpose(0, 2, 1) @ information @ rotations, ups


def _weigh_planes(
    planes: Planes, node_indices: Indices, ups: Floats, sigmas: Floats, uses_floors: Mask
) -> Floats:
    """Return the (F, 3, 3) information of the planes, for (F, 3) `ups` with (P,) errors in rad."""
    normals, plane_ups = planes.normals, ups[node_indices]
    cosines = (normals * plane_ups).sum(axis=1)
    variances = np.einsum("pi,pij,pj->p", plane_ups, planes.covariances, plane_ups)
    variances += GRAVITY.wall_sigma**2
    ratios = cosines**2 / (variances + sigmas**2) / GRAVITY.outlier_sigma_count**2
    wall_weights = (1 - ratios.clip(max=1)) ** 2 / variances * (np.abs(cosines) < 0.5)
    terms = wall_weights[:, None, None] * normals[:, :, None] * normals[:, None]
    # A slope lasts for many keyframes, so all floors of one count as a single weak measurement.
    counts = planes.point_counts * (np.abs(cosines) > 0.9) * uses_floors[node_indices]
    fractions = counts / (np.bincount(node_indices, counts, len(ups))[node_indices] + 1e-9)
    floor_weights = fractions / (1 + (1 - cosines**2) / (GRAVITY.floor_slope**2 + sigmas**2)) ** 2
    floor_weights /= GRAVITY.floor_sigma**2
    terms += _make_direction_information(normals, floor_weights[:, None, None])
    np.add.at(information := np.zeros((len(ups), 3, 3)), node_indices, terms)
    return information


def _build_inertial_system(
    durations: Floats, velocities: Floats, gains: Floats
) -> tuple[sparse.sparray, Floats]:
    """Return the normal equations of each node's up vector and accelerometer bias."""
    jacobians = np.concatenate([STANDARD_GRAVITY * durations[:, None, None] * np.eye(3), gains], 2)
    weighted = jacobians.transpose(0, 2, 1) / GRAVITY.force_noise**2
    weighted /= durations[:, None, None] + 1e-9
    blocks = weighted @ jacobians
    blocks[:, 3:, 3:] += np.eye(3) / (GRAVITY.bias_sigma**2 * len(durations))
    walk = _build_random_walk(GRAVITY.bias_walk**2 * durations[:-1].clip(0.1), 1)
    return _make_block_diagonal(blocks) + walk, (weighted @ velocities[..., None]).ravel()


def _build_random_walk(variances: Floats, vector_index: int) -> sparse.sparray:
    """Return the Hessian of (F - 1,) steps of the up vector (index 0) or of the bias (1)."""
    count = len(variances)
    steps = sparse.eye_array(count, count + 1, k=1) - sparse.eye_array(count, count + 1)
    selector = np.diag(np.repeat(np.eye(2)[vector_index], 3))
    weights = sparse.dia_array((1 / variances[None], [0]), (count, count))
    return sparse.kron(steps.T @ weights @ steps, selector, "csr")


def _normalize_rows(vectors: Floats) -> Floats:
    return vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-12)


def _make_block_diagonal(blocks: Floats) -> sparse.sparray:
    return sparse.bsr_array((blocks, np.arange(len(blocks)), np.arange(len(blocks) + 1))).tocsr()


def _make_direction_information(directions: Floats, weights: Floats | float) -> Floats:
    """Return the (N, 3, 3) information of measurements that up is along (N, 3) `directions`."""
    return weights * (np.eye(3) - directions[:, :, None] * directions[:, None])
