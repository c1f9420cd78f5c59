"""The conformance checks, for any list of families. Code that is not ours judges each."""

import pytest

import refold
from refold.model.traits import Trait
from refold.spellings.gguf.architectures import architectures_of
from refold.spellings.hf import expert_forms
from tests.families import consumers, tiny
from tests.support import adapters, cli, llama_cpp, models
from tests.support.models import torch

BOUND = 0.005  # llama.cpp looks GELU up in a table of F16


def llama_cpp_error(name, folder, path):
    """How far llama.cpp's logits on refold's GGUF are from those of transformers."""
    refold.convert(folder, path, dtype="f32")
    ids, actual = llama_cpp.logits(path, tiny.PROMPT)
    model = tiny.load(name, folder, **tiny.listed("AS_RUN").get(name, {}))
    return tiny.error(actual, models.logits(model, [ids])[0])


class Case:
    def __init__(self, name, root):
        self.name, self.root, self.family = name, root, tiny.FAMILIES[name]
        self.folder = tiny.save(name, root / "hf")
        self.logits = self.logits_of(self.folder)
        self.gguf = root / "model.gguf"
        if architectures_of(self.family):
            self.report = refold.convert(self.folder, self.gguf, verify=True)

    def needs_gguf(self):
        if not architectures_of(self.family):
            pytest.skip(tiny.listed("UNJUDGED")[self.name])

    def needs_llama_cpp(self):
        self.needs_gguf()
        if self.name in tiny.listed("NEWER"):
            pytest.skip("only a newer llama.cpp runs it: see tests/families/newer")

    def logits_of(self, folder):
        return models.logits(tiny.load(self.name, folder))


class Conformance:
    """A subclass gives the fixture `case`."""

    def test_llama_cpp_computes_the_logits_of_transformers(self, case):
        case.needs_llama_cpp()
        assert llama_cpp_error(case.name, case.folder, case.root / "f32.gguf") < BOUND
        wrong = [text for text in case.report.warnings if "llama.cpp" in text]
        assert bool(wrong) <= (case.name in tiny.listed("AS_RUN")), wrong

    def test_it_comes_back_from_gguf(self, case):
        case.needs_gguf()
        refold.convert(case.gguf, case.root / "back")
        back, original = (tiny.load(case.name, f) for f in (case.root / "back", case.folder))
        # 1 + w has lost the last bits of any w that is very near zero, and a scaled norm its last.
        close = {"rtol": 2.0**-22, "atol": 1e-7}
        if not case.family.spelling("gguf").recodings:  # those give other weights that act alike
            torch.testing.assert_close(back.state_dict(), original.state_dict(), **close)
        torch.testing.assert_close(models.logits(back), case.logits)
        assert refold.diff(case.folder, case.gguf).passed

    def test_copies_change_nothing(self, case):
        report = refold.convert(case.folder, case.root / "copy", max_shard_size="1MB")
        assert report.family == case.name
        assert models.config_of(case.root / "copy") == models.config_of(case.folder)
        assert torch.equal(case.logits_of(case.root / "copy"), case.logits)
        if architectures_of(case.family):
            refold.convert(case.gguf, case.root / "copy.gguf")
            assert (case.root / "copy.gguf").read_bytes() == case.gguf.read_bytes()
            assert cli.run("inspect", case.gguf, "--check", "--json").json["problems"] == []

    def test_a_layout_that_does_not_hold_it_refuses_it(self, case):
        for layout in consumers.WRITTEN:
            if not layout.holds(case.family):
                with pytest.raises(refold.RefoldError, match=r"cannot|has no|would not"):
                    refold.convert(case.folder, case.root / "no", to=layout.name, dry_run=True)

    def test_q4_k_m_is_llama_quantizes(self, case):
        case.needs_llama_cpp()
        refold.convert(case.folder, case.root / "ours.gguf", quant="q4_k_m")
        theirs = llama_cpp.quantize(case.gguf, case.root / "theirs.gguf", "q4_k_m")
        llama_cpp.assert_same_tensors(case.root / "ours.gguf", theirs)

    def test_transformers_loads_each_form_of_experts(self, case):
        for form in {"fused", "split"}.intersection(expert_forms(case.family)):
            report = refold.convert(case.folder, case.root / form, experts=form)
            if not report.edited:  # or else the form is a trainer's, and refold has said so
                assert torch.equal(case.logits_of(case.root / form), case.logits)
                assert refold.diff(case.root / form, case.folder).verdict == "identical"

    def test_a_merge_is_pefts(self, case):
        model = tiny.load(case.name, case.folder)
        stacks = {
            n.split(".", 3)[3]
            for n, p in model.named_parameters()
            if "experts." in n and p.ndim == 3
        }
        assert bool(stacks) <= bool(case.family.roles_with(Trait.EXPERT))
        modules = tiny.listed("LORA_TARGETS").get(case.name, "all-linear")
        targets = {"target_modules": modules, "target_parameters": sorted(stacks) or None}
        tuned = adapters.train(model, case.root / "adapter", **targets)
        refold.convert(case.folder, case.root / "merged", lora=case.root / "adapter", dtype="f32")
        expected = tuned.merge_and_unload()
        assert tiny.error(models.logits(expected), case.logits) > 0.01
        torch.testing.assert_close(
            tiny.load(case.name, case.root / "merged").state_dict(), expected.state_dict()
        )


def cases(names):
    @pytest.fixture(scope="module", params=names)
    def case(request, tmp_path_factory):
        return Case(request.param, tmp_path_factory.mktemp(request.param))

    return case
