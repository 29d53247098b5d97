"""Custom methods for the plug-in tests."""

from dataclasses import dataclass

from commem import Method, Settings, setting


@dataclass(frozen=True, kw_only=True)
class RateSettings(Settings):
    rate: float = setting(0.5, low=0, high=1)


class ValidMethod(Method):
    Config = RateSettings
    state = ("mean",)

    def __init__(self, text, configs):
        super().__init__(text, configs)
        self.mean = text.new_zeros(len(configs), len(text))

    def adapt(self, views):
        logits = self.prototypes @ views[0] / self.column("tau")
        self.mean = self.mean.lerp(logits, self.column("rate"))
        return logits - self.mean / 2


def make_subclass(base=ValidMethod, **attributes):
    return type("Mine", (base,), {"__module__": __name__, "__qualname__": "<locals>.Mine", **attributes})
