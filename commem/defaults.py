"""The default prompt templates and backbone for a user's images."""

PHOTO_TEMPLATES = ("a photo of a {}.",)
SELECTED_IMAGENET_TEMPLATES = (  # the subset of CLIP's 80 ImageNet templates that its authors selected
    "itap of a {}.",
    "a bad photo of the {}.",
    "a origami {}.",
    "a photo of the large {}.",
    "a {} in a video game.",
    "art of the {}.",
    "a photo of the small {}.",
)
DEFAULT_TEMPLATES = (*PHOTO_TEMPLATES, *SELECTED_IMAGENET_TEMPLATES)
DEFAULT_BACKBONE = "ViT-B/32"  # about as fast as RN50 and much more accurate; sweeps use the paper's RN50
