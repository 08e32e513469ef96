"""What torch and PEFT let a user do to a model. Each change is large enough to alter its tokens."""

import copy

import torch
from torch.nn.utils import parametrizations, parametrize


def _each_weight(change):
    def changed(model):
        for weight in model.parameters():
            change(weight, torch.randn(weight.shape, dtype=weight.dtype) / 3)

    return changed


def _assign_data(weight, new):
    weight.data = new


def _resize(weight, new):
    weight.requires_grad_(False).resize_(2 * new.numel()).resize_(new.shape).copy_(new)


def _gather_again(weight, new):
    """Do as FSDP does between two forward passes."""
    weight.untyped_storage().resize_(0)
    weight.untyped_storage().resize_(new.nbytes)
    weight.data.copy_(new)


def _move_storage(weight, new):
    weight.share_memory_().data.copy_(new)


def _swap(weight, new):
    torch.utils.swap_tensors(weight, torch.nn.Parameter(new))


def _transpose_in_its_memory(model):
    for weight in model.parameters():
        if weight.ndim == 2 and weight.shape[0] == weight.shape[1]:
            weight.data = weight.data.t()


def _load_by_assignment(model):
    negated = {name: -value for name, value in model.state_dict().items()}
    model.load_state_dict(negated, assign=True)


def _through_half_precision(model):
    model.to(torch.bfloat16).to(torch.float32)
    for weight in model.parameters():
        weight.data.neg_()


def _only_vectors(model):
    for weight in model.parameters():
        if weight.ndim == 1:
            weight.data = torch.randn_like(weight)


def _one_row_of_the_head(model):
    model.lm_head.weight.data[1001] = 40 * torch.randn(model.lm_head.in_features)


def _replace_the_layers(model):
    layers = next(module for module in model.modules() if type(module) is torch.nn.ModuleList)
    for place, layer in enumerate(layers):
        layers[place] = copy.deepcopy(layer)
        for weight in layers[place].parameters():
            weight.neg_()


def _parametrize(model):
    for module in list(model.modules()):
        if getattr(module, "weight", None) is not None and module.weight.ndim == 1:
            parametrize.register_parametrization(module, "weight", torch.nn.Softplus())
    parametrizations.weight_norm(model.lm_head)
    model.lm_head.parametrizations.weight.original0.neg_()


TO_TENSORS = {
    "in place": _each_weight(torch.Tensor.copy_),
    "through data": _each_weight(lambda weight, new: weight.data.copy_(new)),
    "assigned data": _each_weight(_assign_data),
    "set_": _each_weight(torch.Tensor.set_),
    "resize_": _each_weight(_resize),
    "freed and gathered": _each_weight(_gather_again),
    "share_memory_": _each_weight(_move_storage),
    "swap_tensors": _each_weight(_swap),
    "transposed": _transpose_in_its_memory,
    "assigned state": _load_by_assignment,
    "to": _through_half_precision,
    "biases and norms": _only_vectors,
    "one row of the head": _one_row_of_the_head,
    "new layers": _replace_the_layers,
    "parametrized": _parametrize,
}
