"""Covariance algebra that the odometry and the pose tracker share."""

import numpy as np

from usip_core.arrays import Floats

UNKNOWN_SPEED_DEVIATION = 10.0  # m/s, before a velocity is measured


def propagate_covariance(covariance: Floats, translation: Floats) -> Floats:
    """Return a 6x6 pose covariance after a (3,) `translation` (m) has levered its rotation part."""
    jacobian = np.eye(6)
    jacobian[:3, 3:] = -make_cross_matrix(translation)
    return jacobian @ covariance @ jacobian.T


def update_gaussian(
    covariance: Floats, innovation: Floats, information: Floats, gain_mask: Floats | None = None
) -> tuple[Floats, Floats, float]:
    """Return the (N,) correction, the NxN posterior covariance and the innovation's chi-square.

    The (M,) `innovation` measures the first M states. Its MxM `information` may be singular.
    gain_mask: an NxN projection onto the states that may be corrected, as in a Schmidt filter.
    """
    size = len(innovation)
    weights = np.linalg.solve(np.eye(size) + information @ covariance[:size, :size], information)
    gain = covariance[:, :size] @ weights
    reduction = gain @ covariance[:size]
    if gain_mask is not None:
        rest = np.eye(len(covariance)) - gain_mask
        gain, reduction = gain_mask @ gain, reduction - rest @ reduction @ rest.T
    posterior = covariance - reduction
    return (
        gain @ innovation,
        (posterior + posterior.T) / 2,
        float(innovation @ weights @ innovation),
    )


def compute_max_deviation(covariance: Floats) -> float:
    """Return the largest standard deviation in any direction."""
    return float(max(np.linalg.eigvalsh(covariance)[-1], 0) ** 0.5)


def make_cross_matrix(vector: Floats) -> Floats:
    """Return the 3x3 matrix M for which `M @ v` is the cross product of (3,) `vector` and v."""
    x, y, z = vector
    return np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])
