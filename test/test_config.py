import pytest

from usip_core import InputError
from usip_core.keypoints.config import DetectorOptions
from usip_core.training.recipes import DetectorRecipe


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"max_keypoint": 3}, "did you mean 'max_keypoints'"),
        ({"max_keypoints": 0}, "between 1 and 4096"),
        ({"max_keypoints": 2.5}, "type int"),
        ({"max_keypoints": True}, "type int"),
        ({"nms_radius": float("nan")}, "between"),
        ({"nms_radius": "wide"}, "a number"),
        ({"min_range": 70}, "below max_range"),
    ],
)
def test_invalid_option_names_its_cause(overrides, message):
    with pytest.raises(InputError, match=message):
        DetectorOptions().replace_fields(overrides)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_overrides_only_listed_fields(tmp_path, encoding):
    path = tmp_path / "recipe.yaml"
    path.write_bytes("learning_rate: 1e-4\r\nmodel:\r\n  point_widths: [8, 8]\r\n".encode(encoding))
    recipe = DetectorRecipe().replace_from_yaml(path)
    assert (recipe.learning_rate, recipe.model.point_widths) == (1e-4, (8, 8))
    assert recipe.model.nodes == DetectorRecipe().model.nodes


@pytest.mark.parametrize(
    "text",
    ["steps: 2001-13-45", "[" * 3000, "a: [", "- steps", "model: 3", "model: {head_widths: []}"],
)
def test_invalid_yaml_names_its_file(tmp_path, text):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(InputError, match=r"bad\.yaml"):
        DetectorRecipe().replace_from_yaml(tmp_path / "bad.yaml")
