"""Writing a model for mlx-lm, or with its other towers for mlx-vlm."""

from dataclasses import dataclass, replace

from refold.basics.errors import RefoldError
from refold.catalog.tower_layouts import take_towers_apart, tower_entries
from refold.containers.documents import Document, json_file
from refold.containers.output import OutputFile
from refold.containers.shards import write_weights
from refold.layouts.common import hf_folder
from refold.layouts.common.layout import Draft
from refold.layouts.common.reconcile import BEYOND
from refold.layouts.mlx import modules, vlm
from refold.layouts.mlx.choosing import MlxPolicy
from refold.layouts.mlx.config import config_inside, fresh_config, reconcile_with_mlx
from refold.layouts.mlx.moving import as_affine
from refold.layouts.mlx.names import GROUP_SIZE, MLX, MLX_LM, MLX_VLM, QUANTIZATION
from refold.layouts.mlx.reading import stored_family
from refold.model.config import Config
from refold.model.family import Family
from refold.model.job import Job
from refold.model.layer_names import text_config
from refold.model.mapping.assembly import Entry, disassemble, require_roles_only, with_the_rest
from refold.model.model import Model, add_prefix
from refold.model.multimodal import TEXT
from refold.model.options import Options
from refold.model.roles import EMBED, HEAD
from refold.model.spelling import Spelling
from refold.model.traits import Trait
from refold.quantize import drift
from refold.quantize.releases.scheme import KEY
from refold.spellings.mlx import mlx_table
from refold.tensors.codec import F32, F64, Scalar
from refold.tensors.codecs.mlx import types
from refold.tensors.leaves import Zeros
from refold.tensors.tensor import Tensors
from refold.tokenizers.side_files import carried_files


def draft_model(model: Model, job: Job) -> Draft:
    _check_options(model, job)
    spelled = _spell(_with_codes_moved(model, job), job)
    content = replace(model, extras=spelled.model.extras, wrapper=spelled.model.wrapper)
    model, config = spelled.model, spelled.config
    precision = _precision(model, job.options)
    policy = MlxPolicy(model, spelled.family, precision, job)
    typed = _choose_types(spelled, policy)
    if job.imatrix and not policy.searched:
        raise RefoldError("--imatrix has no effect here: only new affine codes are searched.")
    tensors, settings = modules.split_modules(typed), modules.settings_of(typed)
    config = hf_folder.restate_types(config, precision) | {"torch_dtype": precision.dtype.name}
    config |= {QUANTIZATION: settings, KEY: settings} if settings else {}
    config |= {drift.CONFIG_KEY: True} if job.is_calibrated else {}

    def files() -> list[OutputFile]:
        weights = write_weights("model.safetensors", tensors, job.options.max_shard_size, MLX)
        described = json_file(hf_folder.CONFIG, dict(sorted(config.items())))
        return [*weights, described, *carried_files(model, MLX, job)]

    return Draft([tensors], files, typed=typed, content=content)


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


@dataclass(frozen=True)
class _Spelled:
    model: Model  # without what was left out
    family: Family | None  # with the spelling that its engine runs
    entries: list[Entry]
    config: Document


def _spell(model: Model, job: Job) -> _Spelled:
    """Return a model's tensors and its config. A copy keeps what it can."""
    copying = model.origin.layout == MLX
    if copying and model.family is None:
        return _Spelled(model, None, with_the_rest([], model, True), model.config)
    wrapper = model.wrapper if model.wrapper and model.wrapper.layout == MLX else None
    if model.towers and not wrapper:
        return _spell_with_towers(model, job)
    if not copying:
        require_roles_only(model, MLX)
    family = stored_family(model) if wrapper else model.known_family
    if wrapper and model.towers:
        family = vlm.find_vlm_family(model.known_family, wrapper.config) or family
    stated, entries, kept = _spell_language(model, family, MLX_LM, job)
    spelling = family.spelling(MLX)
    config = fresh_config(stated, spelling, kept)
    if wrapper:
        key, inner = wrapper.text_key, config.get(TEXT, config)
        changed = {key: inner} if key else inner | {"model_type": wrapper.config["model_type"]}
        config = wrapper.config | changed
    else:
        entries = _with_prefixes(entries, spelling)
    return _Spelled(model, family, with_the_rest(entries, model, False), config)


def _spell_with_towers(whole: Model, job: Job) -> _Spelled:
    family = vlm.require_vlm_family(whole)
    model, towers = take_towers_apart(whole, MLX, job.notes)
    stated, entries, kept = _spell_language(model, family, MLX_VLM, job)
    spelling = family.spelling(MLX)
    entries = _with_prefixes(entries, spelling)
    for tower in towers:
        if model.origin.layout != MLX:
            vlm.reconcile_tower(tower, job.notes)
        # They go without their roles, since the choice of types is the language model's.
        entries += [Entry(entry.name, entry.tensor) for entry in tower_entries(tower, MLX)]
    entries += [Entry(name, model.extras[name]) for name in model.strays]
    config = config_inside(vlm.outer_config(model, towers), stated, spelling, kept)
    return _Spelled(model, family, entries, config)


def _spell_language(
    model: Model, family: Family, engine: str, job: Job
) -> tuple[Model, list[Entry], Config]:
    """Return the model that the config must state, its tensors, and what a mend changed in it."""
    spelling, kept = family.spelling(MLX), Config()
    # A copy runs as its source does, so it is only mended again if that was.
    was_mended = BEYOND in text_config(model.origin.config or {})
    if model.origin.layout != MLX or job.fact_overrides or was_mended:
        model, kept = reconcile_with_mlx(model, spelling, engine, job.notes)
    if spelling.head == "stored":
        model = model.with_head().with_facts(tie_word_embeddings=False)
    if spelling.constants:  # they are zeros in the places of optional roles
        model = _with_unused(model)
    stored = model.with_head() if spelling.head == "copied" else model
    [entries] = disassemble(stored, mlx_table(family), MLX)
    return model, entries, kept


def _with_prefixes(entries: list[Entry], spelling: Spelling) -> list[Entry]:
    return [replace(entry, name=add_prefix(entry.name, spelling.prefixes)) for entry in entries]


def _choose_types(spelled: _Spelled, policy: MlxPolicy) -> Tensors:
    """Return each tensor in its type. A copied head is run with the embedding's codes."""
    copied = spelled.family and spelled.family.spelling(MLX).head == "copied"
    heads = [entry.name for entry in spelled.entries if copied and entry.keys == (HEAD,)]
    typed = {e.name: policy.typed(e) for e in spelled.entries if e.name not in heads}
    embeddings = (typed[entry.name] for entry in spelled.entries if entry.keys == (EMBED,))
    return typed | dict(zip(heads, embeddings, strict=False))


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


def _precision(model: Model, options: Options) -> Scalar:
    """Return the model's float type, which is that of any scales that it has."""
    main, own = model.main_codec, model.dtype
    if isinstance(main, types.MlxCodec) and main.form.mode == types.AFFINE:
        own = main.precision
    return options.dtype or (F32 if own == F64 else own)
