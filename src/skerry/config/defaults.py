"""Defaults that depend on the kind of run. They are chosen at its first start, and a resume keeps them."""

from collections.abc import Collection

from skerry.config.changes import Sections, dotted, sections_of
from skerry.config.data import DocumentKind
from skerry.config.objective import USUAL_BETA
from skerry.config.schema import Config
from skerry.errors import InputError

AMONG_ISLANDS: dict[str, dict[str, object]] = {
    "muon": {"momentum": None, "betas": [0.6, 0.999], "weight_decay": 0.02},
    "adamw": {"betas": [0.9, 0.999]},
    "adam": {"betas": [0.9, 0.999]},
    "sgd": {},
}
"""Keys of `optim`, by optimizer. docs/bandwidth.md has the experiments behind them."""

_BALANCE_LOSS = 0.001
"""For a mixture of experts whose config has no weight of its own. It is what most of those that have one give."""

# docs/performance.md has the experiments behind these.
_FINE_TUNING_LR = 1e-4
_WIDTH_OF_THAT_LR = 576
_LORA_FACTOR = 10
_DPO_AND_GRPO_FACTOR = 0.3
_CHOOSABLE = (
    *("run.epochs", "data.seq_len", "data.batch_size", "data.val_fraction"),  # By `data.sampling.sizing`.
    *(f"optim.{key}" for key in AMONG_ISLANDS["muon"]),
)


def _fine_tuning(config: Config, dim: int) -> dict[str, object]:
    # Adam moves each weight by about the learning rate, and a wider layer sums more of those moves.
    lr = _FINE_TUNING_LR * min(1.0, _WIDTH_OF_THAT_LR / dim) * (_LORA_FACTOR if config.lora.rank else 1)
    if config.objective.name in ("dpo", "grpo"):
        lr *= _DPO_AND_GRPO_FACTOR
    # Muon harms a model that was pretrained with Adam, but one who sets its keys means to use it.
    means_muon = {"momentum", "nesterov", "muon_steps"} & set(config.optim.changed())
    return {
        "name": "muon" if means_muon else "adamw",
        "lr": max(float(f"{lr:.2g}"), config.optim.end_lr),
        "weight_decay": 0.0,
    }


def _with_optim(config: Config, defaults: dict[str, object]) -> Config:
    return config.replace(
        optim={key: value for key, value in defaults.items() if key not in config.optim.model_fields_set}
    )


def with_defaults_of_its_run(
    config: Config,
    pretrained_dim: int | None,
    lacks_balance_loss: bool = False,
    saved: Sections | None = None,
    chosen: Collection[str] = (),
) -> Config:
    """`pretrained_dim` is the model's width, if it has pretrained weights.

    `saved` is the config of the checkpoint that the job begins from, and `chosen` its keys that no one had set.
    """
    defaults: dict[str, object] = {}
    if pretrained_dim or config.lora.rank:
        defaults |= _fine_tuning(config, pretrained_dim or _WIDTH_OF_THAT_LR)
    if lacks_balance_loss:
        defaults["balance_loss"] = _BALANCE_LOSS
    config = _with_optim(config, {key: saved["optim"].get(key) for key in defaults} if saved else defaults)

    among_islands = AMONG_ISLANDS[config.optim.name]
    if saved:
        kept = [key for key in among_islands if f"optim.{key}" in chosen or config.diloco.has_islands]
        return _with_optim(config, {key: saved["optim"].get(key) for key in kept})
    return _with_optim(config, among_islands) if config.diloco.has_islands else config


def with_objective(config: Config, kind: DocumentKind) -> Config:
    """That which suits the data's documents."""
    name = config.objective.name
    if (kind == "prompts") != (name == "grpo"):
        raise InputError(
            "GRPO needs prompts, and this data is tokenised as something else. Train on the files that have them, or "
            "on what `skerry prepare --prompts` makes of those."
            if name == "grpo"
            else "the data was prepared as prompts, which only GRPO trains on. Set objective.name = 'grpo'."
        )
    if kind == "other":
        if name == "dpo" or config.objective.beta:
            raise InputError(
                "DPO needs preference pairs, and the data has no `chosen` and `rejected` columns. Name them, as in "
                """data.columns = '{chosen = "good", rejected = "bad"}', or remove the `objective` keys."""
            )
        return config.replace(objective={"name": "likelihood"})
    if name == "likelihood":
        raise InputError(
            "the data was prepared as preference pairs, and objective.name is 'likelihood'. To learn the chosen "
            """answers alone, prepare it again with --columns '{completion = "chosen"}'."""
        )
    unusable: dict[str, object] = {
        "optim.z_loss": config.optim.z_loss,
        "compute.loss = 'compiled'": config.compute.loss == "compiled",
        "data.doc_mask = false": config.data.pack and not config.data.doc_mask,
    }
    if name == "grpo":
        unusable |= {
            "data.pack = false": not config.data.pack,
            "data.val_tokens": config.data.val_tokens,
            "data.loss_on": config.data.loss_on,
            "data.overlong": config.data.overlong != "cut",
        }
    objective = "GRPO" if name == "grpo" else "DPO, which the data's preference pairs call for"
    for setting, is_set in unusable.items():
        if is_set:
            raise InputError(f"{setting} does not work with {objective}. Remove it.")
    if name == "grpo":
        return config
    return config.replace(objective={"name": "dpo", "beta": config.objective.beta or USUAL_BETA})


def given_keys(config: Config) -> set[str]:
    return set(dotted(config.model_dump(exclude_unset=True, exclude_none=True)))


def chosen_keys(given: Config, resolved: Config, saved: Sections, chosen_before: Collection[str]) -> list[str]:
    """Those that Skerry has filled in. One stays so when it comes back with its value in a `config.toml`."""
    values = dotted(sections_of(resolved))
    unchanged = {key for key in chosen_before if values.get(key) == dotted(saved).get(key)}
    return [key for key in _CHOOSABLE if key in (given_keys(resolved) - given_keys(given)) | unchanged]
