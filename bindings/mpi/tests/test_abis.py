"""Our headers and libraries against those of MPICH 5, which has both ABIs."""

import re

import pytest
from conftest import HERE, PREFIX, fetched, run

ABIS = pytest.mark.parametrize(
    ("header", "library"), [("mpi.h", "libmpi.so.12"), ("mpi_abi.h", "libmpi_abi.so")]
)


def exported(library):
    return {line.split()[-1] for line in run("nm", "-D", "--defined-only", library).splitlines()}


@ABIS
def test_values_sizes_and_offsets_are_the_same(tmp_path, header, library):
    ours = (PREFIX / "include" / header).read_text()
    rows = [
        line.split()[0]
        for line in (HERE / "../table/constants.txt").read_text().splitlines()
        if line[:1].isalpha()
    ]
    names = [name if name.startswith("MPI") else f"MPI_{name}" for name in rows]
    facts = [name for name in names if f"#define {name} " in ours]
    assert len(facts) > 300
    facts += [f"sizeof({name})" for name in facts]
    facts += [f"sizeof(MPI_{kind})" for kind in ["Status", "Aint", "Count", "Offset", "File", "Request"]]
    facts += [f"__builtin_offsetof(MPI_Status, MPI_{field})" for field in ["SOURCE", "TAG", "ERROR"]]
    lines = "".join(f'__builtin_printf("{fact} %ld\\n", (long)({fact}));\n' for fact in facts)
    (tmp_path / "facts.c").write_text(
        f"#include <stddef.h>\n#include <{header}>\nint main(void) {{ {lines} }}\n"
    )

    def seen_with(prefix):
        run("cc", f"-I{prefix}/include", "facts.c", cwd=tmp_path)
        return run(tmp_path / "a.out").splitlines()

    assert seen_with(PREFIX) == seen_with(fetched("mpich"))


@ABIS
def test_every_call_is_there_with_the_same_type(tmp_path, header, library):
    theirs = {
        name for name in exported(fetched("mpich") / "lib" / library) if re.match("P?MPI_[A-Z][a-z_]", name)
    }
    declared = set(re.findall(r"\w+", (fetched("mpich") / "include/mpi_proto.h").read_text()))
    if header == "mpi_abi.h":
        declared = set(re.findall(r"\w+", (fetched("mpich") / "include" / header).read_text()))
    assert len(theirs & declared) > 1000 and not (theirs & declared) - exported(PREFIX / "lib" / library)
    # The compiler refuses a second declaration that differs from the first.
    ours = re.findall(r"^\w+ P?MPI_\w+\(.*\);$", (PREFIX / "include" / header).read_text(), re.MULTILINE)
    ours = [line for line in ours if not re.search(r"_(c2f|f2c)\(", line)]
    (tmp_path / "both.c").write_text("\n".join([f"#include <{header}>", *ours]))
    run("cc", f"-I{fetched('mpich')}/include", "-fsyntax-only", tmp_path / "both.c")
