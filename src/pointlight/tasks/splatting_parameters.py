"""Checks that training reaches every parameter that a subclass or a callback adds."""

import logging
from itertools import chain

from torch import nn
from torch.optim import Optimizer

from pointlight.errors import InputError
from pointlight.models.splatting import GaussianModel

log = logging.getLogger(__name__)


def check_gaussian_tensors_are_registered(task: nn.Module, model: GaussianModel) -> None:
    """Refuses a tensor with one row for each Gaussian that densification would not reorder."""
    registered_names = {*model.gaussian_parameter_names, "statistics", "pixel_statistics"}
    for owner in (model, task):
        tensors = chain(
            owner.named_parameters(recurse=False),
            owner.named_buffers(recurse=False),
            (
                (name, child.weight)
                for name, child in owner.named_children()
                if isinstance(child, nn.Embedding)
            ),
        )
        for name, tensor in tensors:
            is_registered = owner is model and name in registered_names
            if tensor.shape[:1] == (model.count,) and not is_registered and name != "background":
                raise InputError(
                    f"{name} has one row for each Gaussian, but densification would separate it from them. "
                    f"Create it with model.register_gaussian_parameter({name!r}, initial_value)"
                )


def check_parameters_are_optimized(task: nn.Module, optimizer: Optimizer) -> None:
    optimized_ids = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    for name, parameter in task.named_parameters():
        if parameter.requires_grad and id(parameter) not in optimized_ids:
            raise InputError(
                f"the parameter {name} is not in the optimizer. Create it in a constructor or in `setup`, "
                "and give it a learning rate in task.rates"
            )


def warn_about_untrained_parameters(optimizer: Optimizer) -> None:
    """Names the groups that the optimizer has never updated, if it has updated any."""
    names = [
        group["name"]
        for group in optimizer.param_groups
        if any(parameter.requires_grad and parameter.numel() for parameter in group["params"])
        and not any(optimizer.state.get(parameter) for parameter in group["params"])
    ]
    if names and any(optimizer.state.values()):
        log.warning(f"{', '.join(names)} never received a gradient: the loss does not depend on it")
