import sys

import pytest

from usip_core.errors import format_import_error


@pytest.mark.parametrize(
    ("module", "version", "expected"),
    [
        ("embreex.rtcore_scene", (3, 15), "`pip install '.[simulate]'` in the usip_ros source"),
        ("open3d", (3, 14), "`pip install '.[open3d]'`"),
        ("gtsam", (3, 12), "`pip install gtsam`"),
        ("rclpy", (3, 14), "source a ROS 2 install, or run `pip install '.[ros-wheels]'`"),
        ("open3d", (3, 15), "use Python 3.12 to 3.14"),
        ("small_gicp", (3, 15), "use Python 3.12 to 3.14"),
        ("unknown", (3, 14), "docs/install.md"),
    ],
)
def test_missing_module_advises_an_install_that_exists(monkeypatch, module, version, expected):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "version_info", version)
        message = format_import_error(ModuleNotFoundError(name=module))
    assert expected in message
    assert ("pip install" in message) == ("pip install" in expected)
