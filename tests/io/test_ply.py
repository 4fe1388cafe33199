import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pointlight.errors import InputError
from pointlight.io.ply import read_ply, write_ply

ENCODINGS = {"ascii": "", "binary_little_endian": "<", "binary_big_endian": ">"}
TYPES = {"uchar": "u1", "short": "i2", "uint32": "u4", "float": "f4", "double": "f8"}


def encode_ply(encoding, elements, newline="\n"):
    """A reference encoder for the reader. `elements` is {name: ([(declaration, name)], rows)}."""
    header = ["ply", f"format {encoding} 1.0", "comment café"]
    body = b""
    for name, (properties, rows) in elements.items():
        header += [
            f"element {name} {len(rows)}",
            *(f"property {declaration} {key}" for declaration, key in properties),
        ]
        for row in rows:
            cells = []
            for (declaration, _), value in zip(properties, row, strict=True):
                *list_prefix, value_type = declaration.split()
                cells += (
                    [(list_prefix[1], len(value)), *((value_type, item) for item in value)]
                    if list_prefix
                    else [(value_type, value)]
                )
            if encoding == "ascii":
                body += (" ".join(str(value) for _, value in cells) + newline).encode()
            else:
                body += b"".join(
                    np.array(item, ENCODINGS[encoding] + TYPES[type_name]).tobytes()
                    for type_name, item in cells
                )
    return newline.join([*header, "end_header", ""]).encode() + body


@st.composite
def draw_element(draw):
    scalar = st.sampled_from(list(TYPES))
    list_type = st.builds("list {} {}".format, st.sampled_from(["uchar", "short"]), scalar)
    declarations = draw(st.lists(scalar | list_type, min_size=1, max_size=4))
    number = st.integers(0, 255)
    min_length, max_length = draw(st.sampled_from([(3, 3), (0, 4)]))
    cells = [
        st.lists(number, min_size=min_length, max_size=max_length) if " " in declaration else number
        for declaration in declarations
    ]
    return [(declaration, f"p{index}") for index, declaration in enumerate(declarations)], draw(
        st.lists(st.tuples(*cells), max_size=5)
    )


ELEMENTS_STRATEGY = st.dictionaries(st.sampled_from(["vertex", "face", "edge"]), draw_element(), min_size=1)


@pytest.mark.parametrize("encoding", ENCODINGS)
@given(elements=ELEMENTS_STRATEGY, newline=st.sampled_from(["\n", "\r\n"]))
def test_arbitrary_elements_match_reference_encoder(tmp_path_factory, encoding, elements, newline):
    path = tmp_path_factory.mktemp("ply") / "a.ply"
    path.write_bytes(encode_ply(encoding, elements, newline))
    ply = read_ply(path)
    assert ply.comments == ["café"]
    for name, (properties, rows) in elements.items():
        assert len(ply[name]) == len(rows)
        for index, (declaration, key) in enumerate(properties):
            if " " in declaration:
                counts, values = ply[name].lists[key]
                assert counts.tolist() == [len(row[index]) for row in rows]
                assert values.tolist() == [value for row in rows for value in row[index]]
                assert values.dtype == TYPES[declaration.split()[-1]]
            else:
                assert ply[name].stack_columns([key])[:, 0].tolist() == [row[index] for row in rows]
                assert ply[name].rows.dtype[key].str[1:] == TYPES[declaration]


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_every_truncation_raises_input_error(tmp_path, encoding):
    vertex = [("float", "x"), ("uchar", "red")], [(1.5, 2), (3, 4)]
    face = [("list uchar short", "vertex_indices")], [([0, 1, 1],), ([0, 1, 1, 0],)]
    data = encode_ply(encoding, {"vertex": vertex, "face": face})
    for end in range(len(data) - (encoding == "ascii")):
        (tmp_path / "truncated.ply").write_bytes(data[:end])
        with pytest.raises(
            InputError, match="truncated" if b"end_header" in data[:end] else r"truncated\.ply"
        ):
            read_ply(tmp_path / "truncated.ply")


@pytest.mark.parametrize("encoding", ENCODINGS)
@given(elements=ELEMENTS_STRATEGY, data=st.data())
def test_corruption_raises_only_input_error(tmp_path_factory, encoding, elements, data):
    damaged = bytearray(encode_ply(encoding, elements))
    damaged[-data.draw(st.integers(1, len(damaged)))] = data.draw(st.integers(0, 255))
    path = tmp_path_factory.mktemp("ply") / "a.ply"
    path.write_bytes(damaged)
    try:
        assert len(read_ply(path).elements) <= len(elements)
    except InputError as error:
        assert "a.ply" in str(error)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("element vertex 99999999999999\nproperty float x\nend_header\n1\n", "truncated"),
        ("element vertex 1\nproperty float x\nend_header\n1\n2\n", "more data than its header"),
        ("element vertex 1\nproperty uchar red\nend_header\n0.5\n", "declared uint8, but contains 0.5"),
        ("element vertex 1\nproperty float x\nend_header\n1,5\n", "'1,5'"),
        ("element vertex 1\nproperty quad x\nend_header\n1\n", "property quad x"),
        ("element face 1\nproperty float x\nend_header\n1\n", "no 'vertex' element"),
        ("element vertex 1\nproperty float y\nend_header\n1\n", "lacks the properties x"),
    ],
)
@pytest.mark.usefixtures("memory_limit")
def test_invalid_file_raises_input_error_with_cause(tmp_path, content, cause):
    (tmp_path / "a.ply").write_text("ply\nformat ascii 1.0\n" + content)
    with pytest.raises(InputError, match=cause):
        read_ply(tmp_path / "a.ply")["vertex"].stack_columns(["x"])


def test_trimesh_reads_written_file(tmp_path):
    trimesh = pytest.importorskip("trimesh")
    rng = np.random.default_rng(0)
    xyz = rng.random((70_000, 3))
    faces = rng.integers(0, 70_000, (5, 3), np.int32)
    write_ply(
        tmp_path / "a.ply",
        {"vertex": dict(zip("xyz", xyz.T, strict=True)), "face": {"vertex_indices": faces}},
    )
    mesh = trimesh.load(tmp_path / "a.ply", process=False)
    assert (mesh.vertices == xyz).all() and (mesh.faces == faces).all()
    ply = read_ply(tmp_path / "a.ply", last_element="vertex")
    assert list(ply.elements) == ["vertex"]
    assert (ply["vertex"].stack_columns("zxy", np.float64) == xyz[:, [2, 0, 1]]).all()
