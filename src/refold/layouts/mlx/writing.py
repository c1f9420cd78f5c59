"""Writing a model for mlx-lm."""

from dataclasses import replace

from refold.basics.errors import RefoldError
from refold.containers.documents import Document, json_file
from refold.containers.output import OutputFile
from refold.containers.shards import write_weights
from refold.layouts.common import hf_folder
from refold.layouts.common.layout import Draft
from refold.layouts.common.reconcile import BEYOND
from refold.layouts.mlx import modules
from refold.layouts.mlx.choosing import MlxPolicy
from refold.layouts.mlx.config import fresh_config, reconcile_with_mlx
from refold.layouts.mlx.moving import as_affine
from refold.layouts.mlx.names import GROUP_SIZE, MLX, QUANTIZATION
from refold.layouts.mlx.reading import stored_family
from refold.model.config import Config
from refold.model.family import Family
from refold.model.job import Job
from refold.model.layer_names import text_config
from refold.model.mapping.assembly import Entry, disassemble, require_roles_only, with_the_rest
from refold.model.model import Model, prefixed
from refold.model.traits import Trait
from refold.quantize import drift
from refold.quantize.releases.scheme import KEY
from refold.spellings.mlx import mlx_table
from refold.tensors.codec import F32, F64, Scalar
from refold.tensors.codecs.mlx import types
from refold.tensors.leaves import Zeros
from refold.tokenizers.side_files import carried_files


def draft_model(model: Model, job: Job) -> Draft:
    _check_options(model, job)
    model = _with_codes_moved(model, job)
    family, entries, config = _spell(model, job)
    precision = _precision(model, job)
    policy = MlxPolicy(model, family, precision, job)
    typed = {entry.name: policy.typed(entry) for entry in entries}
    if job.imatrix and not policy.searched:
        raise RefoldError("--imatrix has no effect here: only new affine codes are searched.")
    tensors, settings = modules.apart(typed), modules.settings_of(typed)
    config = hf_folder.restated(config, precision) | {"torch_dtype": precision.dtype.name}
    config |= {QUANTIZATION: settings, KEY: settings} if settings else {}
    config |= {drift.CONFIG_KEY: True} if job.is_calibrated else {}

    def files() -> list[OutputFile]:
        weights = write_weights("model.safetensors", tensors, job.options.max_shard_size, MLX)
        described = json_file(hf_folder.CONFIG, dict(sorted(config.items())))
        return [*weights, described, *carried_files(model, MLX, job)]

    return Draft([tensors], files, typed=typed)


def _check_options(model: Model, job: Job) -> None:
    options = job.options
    if model.family is None and model.origin.layout == MLX and (options.quant or options.fit):
        raise RefoldError(
            "refold does not know this architecture, so it cannot tell which of its modules "
            "mlx-lm can run quantized."
        )
    own = types.FLOAT_FORMS.get(options.quant or "")
    if own and GROUP_SIZE in options.set and not options.precision:
        raise RefoldError(f"--set {GROUP_SIZE}: {options.quant} has groups of {own.group_size}.")


def _spell(model: Model, job: Job) -> tuple[Family | None, list[Entry], Document]:
    """Return the family that mlx-lm runs, its tensors and its config. A copy keeps what it can."""
    copying = model.origin.layout == MLX
    if copying and model.family is None:
        return None, with_the_rest([], model, True), model.config
    keeps_wrapper = model.wrapper is not None and model.wrapper.layout == MLX
    if not keeps_wrapper and not copying:
        require_roles_only(model, MLX)
    family = stored_family(model) if keeps_wrapper else model.known_family
    spelling, kept = family.spelling(MLX), Config()
    # A copy runs as its source does, so it is only mended again if that was.
    if not copying or job.fact_overrides or BEYOND in text_config(model.origin.config or {}):
        model, kept = reconcile_with_mlx(model, spelling, job.notes)
    if spelling.head == "stored":
        model = model.with_head().with_facts(tie_word_embeddings=False)
    if spelling.constants:  # they are zeros in the places of optional roles
        model = _with_unused(model)
    [entries] = disassemble(model, mlx_table(family), MLX)
    config = fresh_config(model, spelling, kept)
    if model.wrapper and keeps_wrapper:
        key, inner = model.wrapper.text_key, config.get("text_config", config)
        changed = (
            {key: inner} if key else inner | {"model_type": model.wrapper.config["model_type"]}
        )
        config = model.wrapper.config | changed
    elif spelling.prefixes:
        entries = [
            replace(entry, name=prefixed(entry.name, spelling.prefixes)) for entry in entries
        ]
    return family, with_the_rest(entries, model, False), config


def _with_unused(model: Model) -> Model:
    """Return the model with zeros for the optional roles that it lacks."""
    keys = (key for key in model.possible_keys() if Trait.OPTIONAL in model.traits(key))
    zeros = {key: Zeros(model.geometry.shape(key), model.dtype) for key in keys}
    return replace(model, tensors=zeros | model.tensors)


def _with_codes_moved(model: Model, job: Job) -> Model:
    if job.options.dtype:
        return model
    moved = {k: new for k, t in model.tensors.items() if (new := as_affine(t, job.reads_values))}
    for key, tensor in moved.items():
        step = f"{model.tensors[key].codec.name} as {tensor.codec.name}"
        text = f"Kept the codes and scales of {step}. Each group's offset is rounded"
        job.notes.add("lossy", text, str(key))
    return replace(model, tensors=model.tensors | moved) if moved else model


def _precision(model: Model, job: Job) -> Scalar:
    """Return the model's float type, which is that of any scales that it has."""
    main, own = model.main_codec, model.dtype
    if isinstance(main, types.MlxCodec) and main.form.mode == types.AFFINE:
        own = main.precision
    return job.options.dtype or (F32 if own == F64 else own)
