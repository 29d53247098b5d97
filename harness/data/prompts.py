"""The text prompts of each class."""

import re
import runpy
from collections.abc import Sequence
from pathlib import Path

from commem.defaults import PHOTO_TEMPLATES
from commem.errors import InputError, make_unknown_name_error
from harness.data.benchmarks import BENCHMARKS
from harness.data.dataset import Dataset
from harness.data.layouts import find_package_file, require_benchmark_path, require_data_root
from harness.data.text import format_truncated_list, make_match_key, read_json, read_lines, warn_once

PROMPT_SETS = ("photo", "ensemble", "templates", "cupl")


def build_class_prompts(dataset: Dataset, prompts: str, data_root: Path | None = None) -> list[list[str]]:
    """Returns the prompts per class of `dataset`. `prompts` is a prompt set name, a template file or a JSON file."""
    match prompts.lower():
        case "photo":
            return _fill_templates(PHOTO_TEMPLATES, dataset.classes)
        case "ensemble":  # CLIP's 80 ImageNet templates, for any dataset
            metadata = runpy.run_path(str(find_package_file("open_clip", "zero_shot_metadata.py")))
            return [[template(name) for template in metadata["OPENAI_IMAGENET_TEMPLATES"]] for name in dataset.classes]
        case "templates":
            return _fill_templates(dataset.templates, dataset.classes)
        case "cupl":
            template_prompts = _fill_templates(dataset.templates, dataset.classes)
            pairs = zip(template_prompts, _read_cupl_prompts(dataset, data_root), strict=True)
            return [class_prompts + sentences for class_prompts, sentences in pairs]
    path = Path(prompts).expanduser()
    if not path.is_file():
        raise make_unknown_name_error("prompt set or file", prompts, PROMPT_SETS)
    content = read_json(path) if path.suffix.lower() == ".json" else read_lines(path)
    if not isinstance(content, list):
        class_sentences = _match_prompts_to_classes(content, dataset.classes, path)
        _warn_about_descriptors(class_sentences, dataset.classes, path)
        return class_sentences
    if not content:
        raise InputError(f"{path} has no templates; write one per line, such as: {PHOTO_TEMPLATES[0]}")
    for template in content:
        if not isinstance(template, str) or "{}" not in template:
            raise InputError(f"{path}: '{template}' has no {{}} for the class name.")
    return _fill_templates(content, dataset.classes)


def _fill_templates(templates: Sequence[str], classes: Sequence[str]) -> list[list[str]]:
    return [[template.replace("{}", name) for template in templates] for name in classes]


def _warn_about_descriptors(class_sentences: list[list[str]], classes: Sequence[str], path: Path) -> None:
    """Warns about each of `classes` whose name is in none of its sentences, which are encoded verbatim."""
    pairs = zip(classes, class_sentences, strict=True)
    if unnamed := [name for name, texts in pairs if not any(_has_class_name(text, name) for text in texts)]:
        warn_once(
            f"{path}: for {len(unnamed):,} of {len(classes):,} classes ({format_truncated_list(unnamed)}), "
            "no sentence contains the class name. "
            "Sentences are used verbatim, and descriptors alone can give every image the same class. "
            f"Write the name in each sentence, as in '{unnamed[0]}, which has ...'."
        )


def _has_class_name(sentence: str, name: str) -> bool:
    """Returns True if `sentence` has `name` or its plural, ignoring case, punctuation, synonyms and parentheses."""
    words = re.findall(r"\w+", make_match_key(re.split(r"(?<=.)[,(/]", name)[0]))
    pattern = r"\W*".join(words)
    return bool(re.search(rf"(?<![a-z0-9]){pattern}(e?s)?(?![a-z0-9])", make_match_key(sentence)))


def _read_cupl_prompts(dataset: Dataset, data_root: Path | None) -> list[list[str]]:
    if not (benchmark := next(filter(None, map(BENCHMARKS.get, dataset.base_names)), None)):
        raise InputError(
            f"{dataset.name} has no CuPL prompts; use --prompts templates, or a JSON file of each class's sentences."
        )
    data_root = require_data_root(data_root, "--prompts cupl")
    path = require_benchmark_path(benchmark, data_root, benchmark.get_cupl_path(data_root))
    return _match_prompts_to_classes(read_json(path), dataset.classes, path)


def _match_prompts_to_classes(content: object, classes: Sequence[str], path: Path) -> list[list[str]]:
    if not isinstance(content, dict):
        raise InputError(f"{path} must map each class name to a list of sentences.")
    sentences_by_key = {make_match_key(name): sentences for name, sentences in content.items()}
    if missing_names := [name for name in classes if make_match_key(name) not in sentences_by_key]:
        raise InputError(f"{path} has no sentences for {format_truncated_list(missing_names)}.")
    class_sentences = []
    for name in classes:
        sentences = content.get(name, sentences_by_key[make_match_key(name)])
        sentences = [sentences] if isinstance(sentences, str) else sentences
        if not isinstance(sentences, list) or not sentences or not all(isinstance(text, str) for text in sentences):
            raise InputError(f"{path}: '{name}' must have a list of one or more sentences.")
        class_sentences.append(list(sentences))
    return class_sentences
