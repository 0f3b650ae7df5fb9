"""Defaults that depend on the kind of run. They are chosen at its first start, and a resume keeps them."""

from skerry.config.changes import Sections
from skerry.config.optim import OptimConfig
from skerry.config.schema import Config

ISLANDS_WITH_MUON: dict[str, object] = {"momentum": 0.8, "betas": [0.9, 0.987], "weight_decay": 0.02}
"""Keys of `optim`. docs/bandwidth.md has the experiments behind them."""

BALANCE_LOSS_OF_OTHERS = 0.001
"""For a mixture whose config has no weight of its own. It is what most of those that have one give."""

# docs/fine-tuning.md has the experiments behind these.
_FINE_TUNING_RATE = 1e-4
_WIDTH_OF_THAT_RATE = 576
_LORA_FACTOR = 10


def _fine_tuning(config: Config, dim: int) -> dict[str, object]:
    # Adam moves each weight by about the rate, and a wider layer sums more of those moves.
    rate = _FINE_TUNING_RATE * min(1.0, _WIDTH_OF_THAT_RATE / dim) * (_LORA_FACTOR if config.lora.rank else 1)
    # Muon harms a model that was pretrained with Adam, but one who sets its keys means to use it.
    means_muon = {"momentum", "nesterov", "muon_steps"} & set(config.optim.changed())
    return {
        "name": "muon" if means_muon else "adamw",
        "lr": max(float(f"{rate:.2g}"), config.optim.end_lr),
        "weight_decay": 0.0,
    }


def _unset(optim: OptimConfig, values: dict[str, object]) -> dict[str, object]:
    return {key: value for key, value in values.items() if key not in optim.model_fields_set}


def with_defaults_of_its_run(config: Config, saved: Sections | None, pretrained_dim: int | None = None) -> Config:
    """`saved` is the config of the checkpoint that the job begins from.

    `pretrained_dim` is the model's width, if it has pretrained weights.
    """
    if pretrained_dim or config.lora.rank:
        chosen = _fine_tuning(config, pretrained_dim or _WIDTH_OF_THAT_RATE)
        if saved:
            chosen = {key: saved["optim"][key] for key in chosen}
        # A key of Muon's may now be at odds with a saved optimizer, which is the user's error.
        given = config.model_dump(exclude_unset=True)
        config = Config(**given | {"optim": chosen | given.get("optim", {})})
    if config.optim.name == "muon":
        chosen = {
            key: value
            for key, value in ISLANDS_WITH_MUON.items()
            if (saved["optim"].get(key) == value if saved else config.diloco.has_islands)
        }
        config = config.replace(optim=_unset(config.optim, chosen))
    return config
