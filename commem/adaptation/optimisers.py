"""Optimizers equivalent to those of `torch.optim`, for parameters [B, P] with a learning rate per run."""

from abc import ABC, abstractmethod

from commem.lazy import Tensor, torch


class Optimiser(ABC):
    """The base class. `state` names the other attributes that `step` updates: zero-initialized tensors [B, ...]."""

    state: tuple[str, ...] = ()

    def __init__(self, parameters: Tensor, lr: Tensor | float) -> None:
        self.parameters, self.lr = parameters, lr

    @abstractmethod
    def step(self, gradient: Tensor) -> None:
        """Updates the parameters and the state in place."""


class SGD(Optimiser):
    state = ("velocity",)

    def __init__(
        self, parameters: Tensor, lr: Tensor | float, momentum: Tensor | float = 0.0, nesterov: bool = False
    ) -> None:
        super().__init__(parameters, lr)
        self.momentum, self.nesterov, self.velocity = momentum, nesterov, torch.zeros_like(parameters)

    def step(self, gradient: Tensor) -> None:
        self.velocity.mul_(self.momentum).add_(gradient)
        self.parameters -= self.lr * (gradient + self.momentum * self.velocity if self.nesterov else self.velocity)


class Adam(Optimiser):
    state = ("momentum", "variance", "steps")

    def __init__(
        self,
        parameters: Tensor,
        lr: Tensor | float,
        betas: tuple[Tensor | float, float] = (0.9, 0.999),
        eps: float = 1e-8,
    ) -> None:
        super().__init__(parameters, lr)
        self.betas, self.eps = betas, eps
        self.momentum, self.variance = torch.zeros_like(parameters), torch.zeros_like(parameters)
        self.steps = torch.zeros_like(parameters[:, :1])

    def step(self, gradient: Tensor) -> None:
        self.step_with_direction(gradient, gradient)

    def step_with_direction(self, direction: Tensor, gradient: Tensor) -> None:
        """Applies a step that updates the first moment with `direction` and the second moment with `gradient`."""
        beta1, beta2 = self.betas
        self.steps += 1
        self.momentum.lerp_(direction, 1 - beta1)
        self.variance.lerp_(gradient.square(), 1 - beta2)
        denominator = (self.variance / (1 - beta2**self.steps)).sqrt_().add_(self.eps)
        self.parameters.addcdiv_(self.momentum * (self.lr / (1 - beta1**self.steps)), denominator, value=-1)
