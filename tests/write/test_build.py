"""The digest of a build follows its code, however that is shipped."""

import compileall
import shutil
import zipfile

import pytest

from refold.write import build


@pytest.mark.parametrize("zipped", [False, True])
def test_bytecode_alone_tells_two_builds_apart(tmp_path, monkeypatch, zipped):
    digests = []
    for number, rounding in enumerate((1, 2)):
        module = tmp_path / str(number) / "codecs/rounding.py"
        module.parent.mkdir(parents=True)
        module.write_text(f"ROUNDING = {rounding}")
        compileall.compile_file(module, ddir="", legacy=True, quiet=1)
        module.unlink()
        package = module.parents[1]
        if zipped:
            package = zipfile.Path(shutil.make_archive(package, "zip", package))
        monkeypatch.setattr(build, "PACKAGE", package)
        digests.append(build.build_digest.__wrapped__())
    assert digests[0] != digests[1]


def test_a_bundle_may_lack_the_metadata_of_libraries(monkeypatch):
    usual = build.build_digest()
    monkeypatch.setattr(build, "_LIBRARIES", ("absent",))
    assert build.build_digest.__wrapped__() != usual
