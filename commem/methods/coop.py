"""CoOp (Zhou et al., 2022): a prompt context trained on labeled images. It does not adapt at test time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from commem.defaults import PHOTO_TEMPLATES
from commem.errors import InputError
from commem.lazy import torch
from commem.method import Task
from commem.methods import coop_checkpoint
from commem.methods.prompts import LearnablePrompts, get_single_config
from commem.methods.zeroshot import ZeroShot
from commem.settings import Settings, setting

if TYPE_CHECKING:
    from commem.clip.encoders import TextEncoder

MIN_START_TOKEN_COSINE = 0.99  # between two copies of the start token embedding; official files are float16


@dataclass(frozen=True, kw_only=True)
class CoOpConfig(Settings):
    context: str = setting("", path=True)  # the path of a CoOp checkpoint

    @property
    def supervised_checkpoint(self) -> str:
        return self.context


def build_placeholder_prompts(encoder: "TextEncoder", classes: Sequence[str], context_length: int) -> LearnablePrompts:
    """Returns prompts with placeholders for `context_length` context vectors."""
    return LearnablePrompts(encoder, classes, " ".join("X" * context_length))


class CoOp(ZeroShot):
    Config = CoOpConfig
    title = "CoOp"
    max_population = 1
    custom_prompts = PHOTO_TEMPLATES  # the hand-written context that the learned one replaces
    context_parameter_count = 0

    @classmethod
    def build(cls, task: Task, configs: Sequence[Any]) -> Self:
        path = get_single_config(configs).context
        vectors, start_embedding, _ = coop_checkpoint.read_context(path)
        prompts = build_placeholder_prompts(task.backbone.text, task.classes, len(vectors))
        if vectors.shape != prompts.initial_context.shape or (
            start_embedding is not None
            and torch.cosine_similarity(start_embedding.to(prompts.start_embedding), prompts.start_embedding, 0)
            < MIN_START_TOKEN_COSINE
        ):
            raise InputError(
                f"context={path} was trained with another backbone than {task.backbone.weights.name}; "
                "use the backbone that it was trained with."
            )
        method = cls(prompts.encode_contexts(vectors.to(prompts.initial_context)[None])[0], configs)
        method.context_parameter_count = vectors.numel()
        return method

    def learnable_parameters(self) -> int:
        return self.context_parameter_count
