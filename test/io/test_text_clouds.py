"""Text tables as spreadsheets, scripts and vendor tools save them."""

import numpy as np
import pytest

from usip_core import InputError, read_cloud
from usip_core.io.formats.text_clouds import read_numeric_table


@pytest.mark.parametrize(
    "text",
    [
        "1.5 -2 3\n4 5 6e1\n",
        "2\n1.5 -2 3 7\n4 5 60 7",
        "\ufeffMy scan\r\n\r\nZ;Y;X;label\r\n3;-2;1,5;car\r\n;;;\r\n60;5;4;tree\r\n",
        '"id","x [m]","y [m]","z [m]"\n"0","1.5","-2","3"\n1,4,5,60\n',
        "x [mm],y [mm],z [mm],i\n,,,0\n1.5,-2,3,1\n,,,0\n4,5,60,1\n",
        "i,x,y,z\n-,m,m,m\n0,1.5,-2,3\n7,,,\n1,4,5,60\n",
        "# a comment\n1.5, -2, 3\n4, 5, 60\n",
        "//X\tY\tZ\n1,5\t-2\t3\n4\t5\t60\nNaN\tNaN\tNaN\n",
    ],
)
def test_spreadsheet_variants_give_the_same_points(tmp_path, text):
    (tmp_path / "cloud.CSV").write_bytes(text.encode())
    assert read_cloud(tmp_path / "cloud.CSV").tolist() == [[1.5, -2, 3], [4, 5, 60]]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"1 2 3\n4 5", "truncated"),
        (b"x,y,z\n1,5,2,5,3,5\n", "semicolons"),
        (b"1,234.5;2;3\n1,5;2.5;3\n", "thousands"),
        (b"time,range,angle,power\n1,2,3,4\n", "not Cartesian"),
        ("1 2 3".encode("utf-16"), "UTF-8"),
        (b"1,2,3,0\n#DIV/0!,5,6,0\n", "DIV/0"),
        (b"", "no row"),
        (b"a,b,c,d\n1,2,3,4\n", "needs x, y and z"),
    ],
)
def test_invalid_text_cloud_error_names_the_cause(tmp_path, content, cause):
    (tmp_path / "cloud.xyz").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        read_cloud(tmp_path / "cloud.xyz")


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ('"intensity","Points_m_XYZ:0","Points_m_XYZ:1","Points_m_XYZ:2"', "7,{},{},{}"),
        ('"Point:0","Point:1","Point:2","Channel","Raw Timestamp"', "{},{},{},0,5"),
        ("Normals:0,Normals:1,Normals:2,Points:0,Points:1,Points:2", "0,0,1,{},{},{}"),
        ("# TIMESTAMP (ns), ROW, X1 (m), Y1 (m), Z1 (m), X2 (m)", "5, 0, {}, {}, {}, 0"),
        ("Version,Error,X,Y,Z,Tag,Ori_x\n47MDL9A0020103,0.0,2,9,600", "5,0x0000,{},{},{},0,1"),
        ("Version,Error,X,Y,Z\n47MDL9A0020103,0.0,2,9,600", "5,0x0000,{},{},{}"),
        ("Time (s) X (m) Y (m) Z (m) Intensity", "0.1 {} {} {} 7"),
        ("# time x y z", "0.1,{},{},{}"),
        ("# x y z in metres", "{} {} {}"),
        ("Point;Northing;Easting;Elevation", "1;{1};{0};{2}"),
        (",0,1,2", "0,{},{},{}"),
        ("0,1,2", "{},{},{}"),
        ('"","V1","V2","V3"', '"1",{},{},{}'),
        (", 0, 1, 2,", "0, {}, {}, {},"),
        ("z,y,x,intensity\n,,,0", "{2},{1},{0},n/a"),
    ],
)
def test_vendor_export_headers_are_parsed(tmp_path, header, row):
    points = [[1.5, -2, 3], [4, 5.25, 60]]
    (tmp_path / "a.csv").write_text("\n".join([header, *(row.format(*point) for point in points)]))
    assert read_cloud(tmp_path / "a.csv").tolist() == points


def test_count_summary_and_header_rows_are_not_points(tmp_path):
    for name, text in {
        "a.pts": "1\n1 2 3 9\n1\n4 5 6 9\n",
        "a.csv": "id,x,y,z\n0,1,2,3\n1,4,5,6\nTotal,5,7,9\n",
        "b.csv": 'x,y,z\n"1,0","2,0",3\n4,"5,0",6\n',
    }.items():
        (tmp_path / name).write_text(text)
        assert read_cloud(tmp_path / name).tolist() == [[1, 2, 3], [4, 5, 6]]
    (tmp_path / "a.csv").write_text("Points:0,Points:1,Points:2\n")
    assert read_cloud(tmp_path / "a.csv").shape == (0, 3)
    (tmp_path / "a.csv").write_text("n/a,2.5,3.5\n4.5,5.5,6.5\n")
    with pytest.raises(InputError, match="first row"):
        read_cloud(tmp_path / "a.csv")


def test_text_column_is_nan_but_text_among_numbers_is_rejected(tmp_path):
    (path := tmp_path / "a.csv").write_text("map,1,2,3\nmap,4,5,6\n")
    np.testing.assert_array_equal(
        read_numeric_table(path)[1], [[np.nan, 1, 2, 3], [np.nan, 4, 5, 6]]
    )
    path.write_text("oops,1,2,3\n0,4,5,6\n")
    with pytest.raises(ValueError, match="oops"):
        read_numeric_table(path)


def test_layout_cannot_hide_generated_column(tmp_path):
    (tmp_path / "a.csv").write_text("a,b,c,generated\n1,2,3,0\n4,5,6,1\n")
    for layout in ("x y z", "x y z _", "kitti"):
        assert read_cloud(tmp_path / "a.csv", layout).tolist() == [[1, 2, 3]]


@pytest.mark.parametrize(
    "header", ["range,azimuth,elevation", "r [m],theta [deg],z", "Lat,Lon,Alt"]
)
def test_non_cartesian_header_is_rejected(tmp_path, header):
    (tmp_path / "a.csv").write_text(f"{header}\n1.5,2.5,3.5\n")
    with pytest.raises(InputError, match="not Cartesian"):
        read_cloud(tmp_path / "a.csv")
