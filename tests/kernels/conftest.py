import pytest

from refold.kernels import compiler
from refold.kernels.trace import Processor


@pytest.fixture(params=["host", "generic"])
def each_processor(request, monkeypatch):
    """Compile for this processor, and then for one of its kind with no extensions."""
    if request.param == "generic":
        monkeypatch.setattr(compiler, "host", lambda: Processor("generic"))
