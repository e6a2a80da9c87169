"""Which networks a stage of pre-training needs, and building them."""

import torch
from mmpretrain.models import BaseSelfSupervisor

from cmtmae_mm.errors import UserError, check_choice
from cmtmae_mm.models.decoder import Decoder
from cmtmae_mm.models.loss import CMTMAEHead, LossTerm
from cmtmae_mm.models.masker import Masker
from cmtmae_mm.models.momentum import MomentumEncoder
from cmtmae_mm.models.parts import build_part, build_preprocessor, plain
from cmtmae_mm.models.preprocessor import BatchPreprocessor
from cmtmae_mm.models.schedules import HasSchedules, Schedule, Scheduled, ScheduledValue
from cmtmae_mm.models.sources import MOMENTUM, TEACHER, TargetSource, TeacherCentre
from cmtmae_mm.models.student import Student
from cmtmae_mm.models.teachers import Teacher
from cmtmae_mm.runtime.compiling import set_compiled

# Of the names in a checkpoint.
STUDENT_PREFIX = "backbone."
MOMENTUM_PREFIX = "momentum_encoder.encoder."


class Networks(HasSchedules, BaseSelfSupervisor):
    """The parts of one stage. `CMTMAE` documents the arguments, and runs the parts.

    A part that the alphas give no weight in the whole stage is not built.
    """

    backbone: Student
    target_generator: Teacher | None
    masker: Masker
    neck: Decoder
    head: CMTMAEHead
    data_preprocessor: BatchPreprocessor

    alpha = ScheduledValue("model.alpha")
    mask_alpha = ScheduledValue("model.mask_alpha", optional=True)
    target_alpha = ScheduledValue("model.target_alpha", optional=True)

    def __init__(
        self,
        *,
        backbone: dict,
        neck: dict | None,
        head: dict | None,
        target_generator: dict | None,
        teachers: dict[str, dict] | None,
        masker: dict | None,
        momentum_encoder: dict | None,
        data_preprocessor: dict | None,
        stage: int,
        alpha: Scheduled,
        mask_alpha: Scheduled | None,
        target_alpha: Scheduled | None,
        rgb_first: bool,
        centre_teacher: bool,
        scale_teacher: bool | str,
        compile_blocks: bool | str,
        init_cfg: dict | list[dict] | None,
    ) -> None:
        check_choice("model.stage", stage, (1, 2))
        check_choice("model.compile_blocks", compile_blocks, ("auto", True, False))
        check_choice("model.scale_teacher", scale_teacher, ("auto", True, False))
        if scale_teacher is True and not centre_teacher:
            raise UserError("model.scale_teacher=True needs model.centre_teacher=True.")

        # A seed's weights depend on the order in which the parts are built.
        student = build_part("backbone", backbone)
        super().__init__(
            backbone=student,
            head=build_part("head", head),
            data_preprocessor=build_preprocessor(data_preprocessor, student.in_channels),
            init_cfg=init_cfg,
        )
        self.stage = stage
        self.alpha = alpha
        self.mask_alpha = mask_alpha
        self.target_alpha = target_alpha
        self.rgb_first = rgb_first
        self.terms = self._choose_terms()
        self.masker = build_part("masker", masker, grid=student.grid)

        further_teachers = teachers or {}
        _check_teacher_configs(further_teachers)
        self._check_source_names(list(further_teachers))
        self._built_teachers: list[str] = []
        for name, config in {TEACHER: target_generator, **further_teachers}.items():
            if self._gives_targets(name) or self._guides_mask(name):
                self._add_teacher(name, config)
            if centre_teacher and self._gives_targets(name):
                centre = TeacherCentre(self.teachers[name].width, scale_teacher)
                self.add_module(f"{name}_centre", centre)

        self.momentum_encoder: MomentumEncoder | None = None
        if self._gives_targets(MOMENTUM) or self._guides_mask(MOMENTUM):
            self.momentum_encoder = build_part(
                "momentum_encoder", momentum_encoder, student=student
            )

        self.neck = self._build_decoder(neck)
        self.neck_config = plain(neck)
        self.set_compiled(compile_blocks is True)

    @property
    def teachers(self) -> dict[str, Teacher]:
        """The teachers that were built, by name."""
        return {name: getattr(self, _teacher_attribute(name)) for name in self._built_teachers}

    @property
    def sources(self) -> dict[str, TargetSource]:
        """The teachers and any momentum encoder, by name."""
        if self.momentum_encoder:
            return {**self.teachers, MOMENTUM: self.momentum_encoder}
        return {**self.teachers}

    @property
    def centres(self) -> dict[str, TeacherCentre]:
        """The centres of the teachers that have one, by the teachers' names."""
        centres = {name: getattr(self, f"{name}_centre", None) for name in self.teachers}
        return {name: centre for name, centre in centres.items() if centre}

    @property
    def device(self) -> torch.device:
        return next(self.backbone.parameters()).device

    @property
    def input_size(self) -> tuple[int, int]:
        """The size to crop at: the student's, enlarged to cover every teacher's."""
        height, width = self.backbone.img_size
        scale = 1.0
        for teacher in self.teachers.values():
            teacher_height, teacher_width = teacher.img_size
            scale = max(scale, teacher_height / height, teacher_width / width)
        return round(scale * height), round(scale * width)

    def teacher_names(self) -> str:
        """Returns the teachers' public names, for a log or a report."""
        return " and ".join(teacher.name for teacher in self.teachers.values()) or "none"

    def schedule_of(self, name: str) -> Schedule:
        """The mask's and the targets' alpha are 0 in stage 1, and by default `alpha` in stage 2."""
        if self.stage == 1 and name != "alpha":
            return Schedule(name, 0.0)
        return self.schedules.get(name, self.schedules["alpha"])

    def set_progress(self, progress: float) -> None:
        """Moves every schedule to this share of the stage. A runner does so before each step."""
        self.progress = progress
        self.masker.progress = progress
        if self.momentum_encoder:
            self.momentum_encoder.progress = progress

    def set_teacher_precision(self, bf16: bool) -> None:
        if bf16:
            for teacher in self.teachers.values():
                teacher.hold_in_bf16()

    def set_compiled(self, compiled: bool) -> None:
        self.is_compiled = compiled
        sizes_vary = self.masker.schedule_of("ratio").varies
        blocks = [*self.backbone.layers, *getattr(self.neck, "decoder_blocks", ())]
        if self.momentum_encoder:
            blocks += self.momentum_encoder.encoder.layers
        set_compiled(self, blocks, compiled, sizes_vary)
        for teacher in self.teachers.values():
            set_compiled(teacher.tower, teacher.blocks, compiled, sizes_vary)

    def _choose_terms(self) -> list[LossTerm]:
        """Returns the terms that have a weight at some step, and freezes the others."""
        weighted: set[str] = set()
        for alpha in self.schedule_of("target_alpha").sample_values():
            weighted.update(self.head.weights(alpha))
        terms = []
        for name, term in self.head.terms.items():
            if name in weighted:
                terms.append(term)
            else:
                term.requires_grad_(False)  # an idle parameter would break DDP
        return terms

    def _gives_targets(self, source: str) -> bool:
        return any(term.source == source for term in self.terms)

    def _guides_mask(self, source: str) -> bool:
        alphas = self.schedule_of("mask_alpha").sample_values()
        return any(source in self.masker.guides(alpha) for alpha in alphas)

    def _check_source_names(self, further_teachers: list[str]) -> None:
        """Every source that is read must exist, and every further teacher must be read."""
        teachers = (TEACHER, *further_teachers)
        sources = (TEACHER, MOMENTUM, *further_teachers)
        read = {self.masker.source}
        for term in self.head.terms.values():
            if term.source is not None:
                check_choice(f"The {term.name} term's source", term.source, sources)
                read.add(term.source)
        check_choice("masker.source", self.masker.source, teachers)
        for name in further_teachers:
            if name not in read:
                raise UserError(
                    f"Nothing reads the teacher {name}. Add dict(type='FeatureTerm', "
                    f"source={name!r}) to model.head.terms."
                )

    def _add_teacher(self, name: str, config: dict | None) -> None:
        if config is None:
            raise UserError("These settings need a teacher: set model.target_generator.")
        with torch.random.fork_rng(devices=[]):  # one seed, one decoder, whatever the teacher
            teacher = build_part("target_generator", config, grid=self.backbone.grid)
        channels = self.backbone.in_channels
        sees_first_three = self.rgb_first and teacher.in_channels == 3 and channels > 3
        if teacher.in_channels != channels and not sees_first_three:
            raise UserError(
                f"The teacher takes {teacher.in_channels} channels, and the backbone {channels}. "
                "Choose a teacher of the same input, or set model.rgb_first=True."
            )
        setattr(self, _teacher_attribute(name), teacher)
        self._built_teachers.append(name)

    def _build_decoder(self, config: dict | None) -> Decoder:
        if all(term.tokens == "visible" for term in self.terms):
            raise UserError("No loss term has a weight at the hidden patches. Set head.target.")
        student = self.backbone
        widths = [self._target_width(term) for term in self.terms]
        decoder = build_part("neck", config, grid=student.grid, embed_dim=student.embed_dims)
        if not isinstance(decoder, Decoder):
            raise UserError(f"model.neck is a {type(decoder).__name__}, which must be a Decoder.")
        decoder.add_heads(self.terms, widths, student.embed_dims)
        return decoder

    def _target_width(self, term: LossTerm) -> int:
        source_width = self.sources[term.source].width if term.source else 0
        width = term.width(self.backbone.patch_size, self.backbone.in_channels, source_width)
        if not width:
            raise UserError(f"The loss term {term.name} needs a `source`, or its own `width`.")
        return width


def _teacher_attribute(name: str) -> str:
    return "target_generator" if name == TEACHER else f"{name}_teacher"


def _check_teacher_configs(teachers: object) -> None:
    def is_entry(name: str, config: object) -> bool:
        return name.isidentifier() and name not in (TEACHER, MOMENTUM) and isinstance(config, dict)

    if not isinstance(teachers, dict) or not all(map(is_entry, teachers, teachers.values())):
        raise UserError(
            "model.teachers has a config for each name, as in dict(dino=dict(type='ViTTeacher'"
            ", ...)). A name is one word, and neither teacher nor momentum."
        )
