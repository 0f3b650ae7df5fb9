"""Reading a PEFT adapter's tensors into a model, whichever of its classes the adapter was made on."""

from collections.abc import Iterable, Mapping

import torch

from skerry.errors import InputError
from skerry.models import peft
from skerry.models.hub import ModelSource
from skerry.models.published import TensorFiles
from skerry.models.spec import ModelSpec
from skerry.parallel.mesh import Box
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
    names = _own_names(spec, [*(f"{target}.weight" for target in targets), *also_train])
    own_targets = [names.get(f"{target}.weight", target).removesuffix(".weight") for target in targets]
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


def read_adapter(adapter: ModelSource, spec: ModelSpec, tokens: list[int], parts: Mapping[str, Part]) -> None:
    """`spec` has the adapters, and trains the rows of `tokens`."""
    files = _files(adapter)
    split = {key: _split(key) for key in files.stored}
    names = _own_names(spec.untuned, [name for name, _ in split.values()])
    whole_heads = [key for key, (name, ending) in split.items() if not ending and names.get(name) == spec.head]
    if whole_heads and spec.head == spec.embedding:
        _check_still_tied(adapter, files, whole_heads)

    for key, (theirs, ending) in split.items():
        matrix = names.get(theirs, theirs)
        is_rows = ending == peft.STORED_ROWS
        name = matrix.removesuffix(".weight") + (peft.ROWS if is_rows else ending) if ending else matrix
        shape = files.stored[key].shape
        if not spec.trains(name) or not (is_rows or shape == spec.shapes()[name]):
            raise InputError(
                f"{adapter.name} has {name} of shape {shape}, which this run does not train. Check that "
                "model.name is its base, and leave lora.rank, lora.targets and lora.also_train unset."
            )
        if name in parts and is_rows:
            parts[name].fill_from(_changes(adapter, spec, matrix, tokens, key), Box.whole(parts[name].shape))
        elif name in parts:
            files.fill(key, parts[name])
