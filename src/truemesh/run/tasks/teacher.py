"""Finding a teacher, and refusing one that cannot teach this model."""

from collections.abc import Sequence
from dataclasses import replace

from truemesh.console import note
from truemesh.data.rows import Rows
from truemesh.data.tokenizer import Tokenizer
from truemesh.data.tokenizer_files import VISION_TOKENS
from truemesh.errors import InputError
from truemesh.models.custom import is_custom
from truemesh.models.fallback.model import FallbackModel, has_plain_head
from truemesh.models.family import text_of
from truemesh.models.fit import SHALLOW, Fit
from truemesh.models.miniature import miniature
from truemesh.models.source import ModelSource
from truemesh.run.finding import find_source
from truemesh.run.layout import check_ep, check_mesh, check_pipeline
from truemesh.run.recipe import MeshTable, ModelTable
from truemesh.run.reports.weights import of_source
from truemesh.run.settings import Settings
from truemesh.run.setup import Setup, find_weights
from truemesh.spmd import Mesh


def find_teacher(settings: Settings, student: ModelSource, data: Sequence[Rows]) -> Setup:
    """Without `data`, it is only to be checked or planned, and its weights are not looked for."""
    if not (name := settings.distill.teacher):
        raise InputError('The task "distill" needs a teacher. Set distill.teacher to a model\'s name.')
    own = settings.model_copy(update={"model": ModelTable(name=name)})
    try:
        teacher = _shrunk(teacher_source(name), student, own.mesh) if student.small else teacher_source(name)
        model = teacher.build(Mesh())
        _check_vocabulary(student, teacher)
        check_mesh(own, text_of(teacher.config))
        check_pipeline(own, model)
        if model.expert_multiple:
            check_ep(own.mesh, model.expert_multiple)
    except InputError as error:
        raise InputError(f"distill.teacher: {error}") from None
    for source, built in ((student, student.build(Mesh())), (teacher, model)):
        if isinstance(built, FallbackModel) or not has_plain_head(built):
            raise InputError(
                f"{source.name} can neither teach nor be taught, since it makes its logits whole and by itself. "
                "That takes a model of truemesh's families, or one whose last unit is a Head."
            )
    if not data:
        return Setup(own, teacher, None, None)
    forms = [each.image_format(settings.data.max_pixels) for each in (student, teacher)]
    if any(part.corpus.images for rows in data for part in rows.parts) and forms[0] != forms[1]:
        raise InputError(f"distill.teacher: the data has images, and {name} does not read them as {student.name} does.")
    pretrained = find_weights(own, teacher, model)
    if not student.small:
        note(f"Teacher {of_source(own, teacher, pretrained is not None)}")
    return Setup(own, teacher, pretrained, None)


def teacher_source(name: str) -> ModelSource:
    return find_source(ModelTable(name=name))


def _shrunk(teacher: ModelSource, student: ModelSource, mesh: MeshTable) -> ModelSource:
    """For `verify`, whose student is a miniature."""
    small = replace(teacher, files=student.files, folder=None, small=True)
    if is_custom(teacher.config):
        return replace(small, config=teacher.config | small.describe_custom())
    own = Mesh(**mesh.layout)
    config = miniature(teacher.config, Fit(own, own, layers=SHALLOW)) or teacher.config
    text = config.get("text_config", config)
    text |= dict.fromkeys(
        text.keys() & {"vocab_size", "vocab_size_per_layer_input"}, text_of(student.config)["vocab_size"]
    )
    # Their ids follow the student's vocabulary, which differs from trial to trial.
    config |= {key: student.config[key] for key in config.keys() & student.config.keys() & {*VISION_TOKENS}}
    return replace(small, config=config)


def _check_vocabulary(student: ModelSource, teacher: ModelSource) -> None:
    ours, theirs = (text_of(each.config)["vocab_size"] for each in (student, teacher))
    if ours != theirs:
        raise InputError(
            f"{teacher.name} has a vocabulary of {theirs:,} tokens, and {student.name} one of {ours:,}. "
            "A teacher must have the same."
        )
    tokenizers = [Tokenizer(each.files) for each in (student, teacher)]
    if all(each.exists for each in tokenizers):
        own, other = ({number: token for token, number in each.opened.get_vocab().items()} for each in tokenizers)
        # A tuned model often names tokens that its base leaves spare.
        spare = {number for each in tokenizers for number in each.opened.added_tokens_decoder}
        if differing := [number for number in own.keys() & other.keys() - spare if own[number] != other[number]]:
            at = min(differing)
            raise InputError(
                f"{teacher.name} has another vocabulary than {student.name}: {len(differing):,} ids are other tokens. "
                f"The first is {at}, which is {other[at]!r} there and {own[at]!r} here."
            )
