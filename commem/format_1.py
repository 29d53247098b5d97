"""Settings in files of the first release, in which ComMem and the first `commem_plus` were one class."""

from collections.abc import Mapping
from typing import Any

from commem.methods.commem import Config
from commem.methods.commem_plus import PlusConfig

PLUS_SETTINGS = {  # the values are the `commem_plus` defaults; for ComMem each was 0 or absent
    "pull": 0.003,
    "balance": 0.0,
    "whiten": 60.0,
    "persistence": 1.0,
    "diversity": 0.0,
    "centre": 1.0,
    "text_pull": 0.003,
    "ageing": 0.01,
    "lift": 2.0,
    "patience": 120.0,
}


def convert_saved_config(settings: Mapping[str, Any]) -> Config:
    """Returns the current config for format 1 `settings`. `centre` replaces `balance` and `diversity`.

    All three are regularizers against collapse.
    """
    paper_settings = {name: value for name, value in settings.items() if name not in PLUS_SETTINGS}
    if not any(settings.get(name) for name in PLUS_SETTINGS):
        return Config.create_for_dataset("", paper_settings)
    plus_settings = {name: settings.get(name, 0) for name in PlusConfig.get_field_names() if name in PLUS_SETTINGS}
    if settings.get("balance") or settings.get("diversity"):
        plus_settings["centre"] = plus_settings["centre"] or 1
    return PlusConfig.create_for_dataset("", paper_settings | plus_settings)
