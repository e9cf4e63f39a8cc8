"""The plot of a keypoint evaluation."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

from usip_core.arrays import Floats


def draw_curves(
    path: Path,
    repeatability: Mapping[str, Mapping[str, Mapping[int, float]]],
    calibration: Mapping[str, tuple[Floats, Floats]],
) -> None:
    """Save a panel per group with a curve per method, and a panel of error against sigma."""
    figure = Figure(figsize=(4.4 * (len(repeatability) + 1), 3.8), layout="constrained")
    *panels, sigma_panel = figure.subplots(1, len(repeatability) + 1)
    colors: dict[str, str] = {}
    for axes, (group, methods) in zip(panels, repeatability.items(), strict=True):
        for name, scores in methods.items():
            color = colors.setdefault(name, f"C{len(colors)}")
            axes.plot(list(scores), list(scores.values()), ".-", label=name, color=color)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:.0f}")
        axes.set(title=group, xlabel="keypoints", ylabel="repeatability, %", ylim=(0, 100))
        axes.legend(fontsize="small", ncols=2)
        sigma_panel.plot(*calibration[group], ".-", label=group)
    sigma_panel.axline((0, 0), slope=1, color="gray", linestyle=":")
    sigma_panel.set(title="calibration", xlabel="sigma, m", ylabel="median error, m", ylim=(0, 1.5))
    sigma_panel.legend(fontsize="small")
    figure.savefig(path, dpi=90)
