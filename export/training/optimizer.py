"""Adam, with each matrix's gradient rotated into its own principal axes: one-sided SOAP (Vyas et al. 2024).

A layer's inputs are strongly correlated, so plain Adam is slow to learn the weak directions. That matters here, because
a run makes only a few thousand updates.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

_MAX_TABLE_SIDE = 16  # a matrix with a side this short is a small table, and is not rotated
_MAX_ROTATED_INPUTS = 1024  # the cost of finding the axes grows with the cube of the number of inputs
_ROTATED_GAIN = 3.5  # rotated updates are stable at this multiple of the learning rate
_BETAS = 0.85, 0.98
_COVARIANCE_EVERY = 4  # steps
_COVARIANCE_RATE = 0.1
_FIRST_REFRESHES = (0, 4, 8, 16, 32, 64, 128)  # the steps at which the axes are recomputed
_REFRESH_EVERY = 128  # steps, after those


class _Rotated:
    """A weight matrix that is trained in rotated axes. Adam sees only `update`, which has one column per axis."""

    def __init__(self, weight: Tensor, size: Tensor, dtype: torch.dtype) -> None:
        self.weight = weight
        self.size = size
        self.update = torch.zeros_like(weight)
        self.axes = torch.eye(weight.shape[1], dtype=dtype, device=weight.device)
        self.covariance = torch.zeros_like(self.axes, dtype=torch.float32)  # of the gradient's columns

    def rotate_gradient(self, step: int, momentum: Tensor | None) -> None:
        assert self.weight.grad is not None
        gradient = self.weight.grad.to(self.axes.dtype)
        if step % _COVARIANCE_EVERY == 0:
            self.covariance.lerp_((gradient.T @ gradient).float(), _COVARIANCE_RATE)
        if step in _FIRST_REFRESHES or step % _REFRESH_EVERY == 0:
            self._refresh_axes(momentum)
        self.update.grad = (gradient @ self.axes).float()

    def _refresh_axes(self, momentum: Tensor | None) -> None:
        """Recompute the axes. They are sorted by variance, so Adam's variance estimate still suits each column."""
        scaled = self.covariance / (self.covariance.trace() + 1e-30)
        scaled.diagonal().add_(1e-9)
        # CUDA's float32 solver may not converge if many variances are nearly zero, as they are in the first steps.
        if scaled.is_cuda:
            scaled = scaled.double()
        axes = torch.linalg.eigh(scaled).eigenvectors.float()
        if momentum is not None:
            momentum.copy_(momentum @ (self.axes.float().T @ axes))
        self.axes = axes.to(self.axes.dtype).contiguous()

    def apply_update(self) -> None:
        self.weight.addcmul_(self.update.to(self.axes.dtype) @ self.axes.T, self.size)
        self.update.zero_()


class Optimizer:
    """The learning rate is relative to each weight's size, because the weights of a T5 layer differ a thousandfold."""

    def __init__(self, weights: Sequence[Tensor], sizes: Mapping[Tensor, float], dtype: torch.dtype) -> None:
        """`sizes` overrides the size of weights whose initial values do not show it. Rotations run in `dtype`."""
        self._weights = weights
        self._rotated = []
        groups = []
        for weight in weights:
            if weight.ndim == 2 and min(weight.shape) > _MAX_TABLE_SIDE and weight.shape[1] <= _MAX_ROTATED_INPUTS:
                size = weight.new_tensor(sizes[weight]) if weight in sizes else _root_mean_square(weight, dim=1)
                self._rotated.append(_Rotated(weight, size, dtype))
                groups.append({"params": [self._rotated[-1].update], "size": _ROTATED_GAIN})
            else:
                groups.append({"params": [weight], "size": sizes.get(weight) or float(_root_mean_square(weight))})
        self._adam = torch.optim.Adam(groups, betas=_BETAS, eps=1e-12, fused=True)
        self._steps = 0

    @torch.no_grad()
    def step(self, rate: float, discard: Tensor) -> None:
        """Apply and clear the gradients. If `discard` is true, as after a loss that overflowed, they count as zeros."""
        for weight in self._weights:
            if weight.grad is not None:
                weight.grad.masked_fill_(discard, 0.0)
        for group in self._adam.param_groups:
            group["lr"] = rate * group["size"]
        for matrix in self._rotated:
            matrix.rotate_gradient(self._steps, self._adam.state[matrix.update].get("exp_avg"))
        self._adam.step()
        for matrix in self._rotated:
            matrix.apply_update()
        for weight in self._weights:
            weight.grad = None
        self._steps += 1

    def state(self) -> dict[str, Any]:
        rotated = [[matrix.size, matrix.axes, matrix.covariance] for matrix in self._rotated]
        return {"adam": self._adam.state_dict(), "rotated": rotated, "steps": self._steps}

    def resume(self, state: Mapping[str, Any]) -> None:
        self._adam.load_state_dict(state["adam"])
        for matrix, (size, axes, covariance) in zip(self._rotated, state["rotated"], strict=True):
            matrix.size.copy_(size)
            matrix.axes.copy_(axes)
            matrix.covariance.copy_(covariance)
        self._steps = state["steps"]


def _root_mean_square(weight: Tensor, dim: int | None = None) -> Tensor:
    return weight.detach().square().mean(dim=dim, keepdim=True).sqrt().clamp(min=1e-3)
