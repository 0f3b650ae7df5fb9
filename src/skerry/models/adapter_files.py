"""Reading a PEFT adapter's tensors into a model, whichever of its classes the adapter was made on."""

from collections.abc import Iterable, Mapping

import torch

from skerry.errors import InputError
from skerry.models import peft
from skerry.models.hub import ModelSource
from skerry.models.lora import Lora
from skerry.models.spec import ModelSpec
from skerry.models.tensor_files import TensorFiles
from skerry.parallel.mesh import Box, Shape
from skerry.parallel.parts import Part

_ENDINGS = (peft.DOWN, peft.UP, peft.STORED_ROWS)
_MERGE_IT = "Merge it into its base with PEFT, and train that."


def _own_names(spec: ModelSpec, names: Iterable[str]) -> dict[str, str]:
    """For those that name a tensor of the model: here, in its declared class, or in its files."""
    unknown = [name for name in names if name not in spec.shapes()]
    known = {name: name for name in spec.shapes()} | {"lm_head.weight": spec.head}
    if not unknown:
        return known
    stored = {
        group.keys[0]: group.names[0] for group in spec.files.groups(unknown) if group.names and not group.converter
    }
    return stored | {name: own for name, own in spec.files.declared_names().items() if own} | known


def own_patterns(
    adapter: ModelSource, spec: ModelSpec, targets: list[str], also_train: list[str]
) -> tuple[list[str], list[str]]:
    """An adapter's `lora.targets` and `lora.also_train`, in this model's names. Any that a user has set stay."""
    adapted = {name.partition(".lora_")[0] for name in map(peft.name_in, _files(adapter).stored)}
    names = _own_names(spec, [*targets, *(f"{target}.weight" for target in targets), *also_train])
    own_targets = [names.get(f"{own}.weight", names.get(own, own)).removesuffix(".weight") for own in targets]
    linears = spec.linears().keys() - spec.bypassed()
    for target, own in zip(targets, own_targets, strict=True):
        if target in adapted and own not in linears:
            raise InputError(
                f"the adapter {adapter.name} adapts {target}, and Skerry adapts only the linear layers in a text "
                f"model's blocks. Check that model.name is its base. If so, merge the two with PEFT, and train that."
            )
    return own_targets, [names.get(name, name) for name in also_train]


def _files(adapter: ModelSource) -> TensorFiles:
    return TensorFiles([peft.weights_of(adapter)])


def _split(key: str) -> tuple[str, str]:
    """The name of the model's tensor that a stored one is or adapts, and the ending of an adapter's."""
    name = peft.name_in(key)
    ending = next((ending for ending in _ENDINGS if name.endswith(ending)), "")
    return (name.removesuffix(ending) + ".weight" if ending else name), ending


def _check_still_tied(adapter: ModelSource, files: TensorFiles, keys: list[str]) -> None:
    """`keys` are of a matrix that is both the embedding and the head."""
    are_equal = all(torch.equal(files.tensor(keys[0]), files.tensor(key)) for key in keys[1:])
    modules = [peft.name_in(key).removesuffix(".weight") for key in keys]
    if not are_equal or (len(keys) == 1 and peft.unties(adapter, modules)):
        raise InputError(
            f"the adapter {adapter.name} trained the embedding and the head apart, and its base ties them. "
            f"{_MERGE_IT} The merged model needs tie_word_embeddings = false in its config.json."
        )


def _changes(adapter: ModelSource, spec: ModelSpec, name: str, tokens: list[int], key: str) -> torch.Tensor:
    """Of the rows of `tokens` in a matrix, from the rows that the adapter has."""
    changes = torch.zeros(len(tokens), spec.shapes()[name][1])
    own = peft.tokens_of(adapter, peft.name_in(key).removesuffix(peft.STORED_ROWS))
    if not set(own) <= set(tokens):
        raise InputError(f"the adapter {adapter.name} has rows for the tokens {own}. Leave lora.train_tokens unset.")
    for token, row in zip(own, _files(adapter).tensor(key), strict=True):
        changes[tokens.index(token)] = row - spec.files.first_rows(name, token, 1)[0]
    return changes


def _not_trained(adapter: ModelSource, name: str, shape: Shape) -> InputError:
    return InputError(
        f"{adapter.name} has {name} of shape {shape}, which this run does not train. Check that "
        "model.name is its base, and leave lora.rank, lora.targets and lora.also_train unset."
    )


def _read_stack(
    adapter: ModelSource, spec: ModelSpec, lora: Lora, stack: str, own: peft.StackAdapter, parts: Mapping[str, Part]
) -> None:
    """PEFT may give stacks unlike ranks and scales. Spare ranks stay as they were drawn, and B takes up the scale."""
    files = _files(adapter)
    down = files.tensor(own.holder + peft.DOWN).float().unflatten(0, (-1, own.rank))
    up = files.tensor(own.holder + peft.UP).float().unflatten(1, (own.rank, -1)).permute(2, 0, 1)
    linear = spec.stacks().get(stack)
    fits = linear and (len(down), down.shape[2], up.shape[1]) == (linear.experts, linear.inputs, linear.outputs)
    names = peft.adapter_of(stack)
    if not (linear and fits and spec.trains(names[0]) and own.rank <= lora.expert_rank):
        raise _not_trained(adapter, names[0], tuple(down.shape))
    for name, values in zip(names, (down, up * (own.scale / lora.scale_for(linear))), strict=True):
        if name in parts:
            parts[name].fill_from(values, Box.whole(tuple(values.shape)))


def read_adapter(adapter: ModelSource, spec: ModelSpec, lora: Lora, parts: Mapping[str, Part]) -> None:
    """`spec` has the adapters that `lora` describes."""
    files = _files(adapter)
    tokens = lora.train_tokens
    stacks = peft.stack_adapters(adapter, files.stored)
    split = {key: _split(key) for key in peft.keys_beside(stacks, files.stored)}
    names = _own_names(spec.untuned, [*stacks, *(name for name, _ in split.values())])
    for stack, own in stacks.items():
        _read_stack(adapter, spec, lora, names.get(stack, stack), own, parts)
    whole_heads = [key for key, (name, ending) in split.items() if not ending and names.get(name) == spec.head]
    if whole_heads and spec.head == spec.embedding:
        _check_still_tied(adapter, files, whole_heads)

    for key, (theirs, ending) in split.items():
        matrix = names.get(theirs, theirs)
        is_rows = ending == peft.STORED_ROWS
        name = matrix.removesuffix(".weight") + (peft.ROWS if is_rows else ending) if ending else matrix
        shape = files.stored[key].shape
        if not spec.trains(name) or not (is_rows or shape == spec.shapes()[name]):
            raise _not_trained(adapter, name, shape)
        if name in parts and is_rows:
            parts[name].fill_from(_changes(adapter, spec, matrix, tokens, key), Box.whole(parts[name].shape))
        elif name in parts:
            files.fill(key, parts[name])
